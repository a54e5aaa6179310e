"""CIFAR-10 and CIFAR-100 batches, in their binary and their Python form."""

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.formats import pickles

_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE
Batch = tuple[NDArray[np.uint8], NDArray[np.int64]]


def read_binary(data: bytes, classes: int) -> Batch:
    """Return the images and labels of a binary batch of CIFAR-10 or CIFAR-100, as `classes` says.

    A row is the label (after the coarse one, in CIFAR-100), then the red, green and blue planes.
    """
    label_bytes = 1 if classes == 10 else 2
    count, left_over = divmod(len(data), label_bytes + _IMAGE_BYTES)
    if left_over or not count:
        raise DataError(
            f"the file is cut off: {len(data):,} bytes are {count:,} rows of {label_bytes + _IMAGE_BYTES:,} "
            f"and {left_over:,} left over. Fetch it again."
            + ' If it holds token ids, pass dtypes={"input_ids": "uint16"} or the like.'
            * (classes != 10)
        )
    rows = np.frombuffer(data, np.uint8).reshape(count, -1)
    return _checked(rows[:, label_bytes:], rows[:, label_bytes - 1], classes)


def read_pickled(data: bytes, classes: int) -> Batch:
    """Return the images and labels of a pickled batch. No code in the pickle is run."""
    batch = pickles.load_dict(data)
    planes, labels = batch.get("data"), batch.get("labels", batch.get("fine_labels"))
    if not isinstance(planes, np.ndarray) or planes.dtype != np.uint8 or planes.shape[1:] != (_IMAGE_BYTES,):
        raise DataError(f"a CIFAR batch has 'data', uint8 of N x {_IMAGE_BYTES}; this does not. Fetch it again.")
    if not isinstance(labels, list | np.ndarray) or not all(isinstance(n, int | np.integer) for n in labels):
        raise DataError("a CIFAR batch has whole numbers under 'labels' or 'fine_labels'. Fetch it again.")
    if len(labels) != len(planes):
        raise DataError(f"the batch has {len(planes):,} images but {len(labels):,} labels. Fetch it again.")
    return _checked(planes, np.asarray(labels), classes)


def _checked(planes: NDArray[np.uint8], labels: NDArray[np.integer], classes: int) -> Batch:
    """Check that the labels are in range, and turn the colour planes into H x W x C images."""
    if len(wrong := np.flatnonzero((labels < 0) | (labels >= classes))):
        raise DataError(
            f"record {wrong[0]} has the label {labels[wrong[0]]}, but CIFAR-{classes} has {classes} classes. "
            "Fetch the file again."
        )
    images = np.empty((len(planes), _SIDE, _SIDE, 3), np.uint8)
    for channel in range(3):  # several times faster than copying a transposed view
        images[..., channel] = planes.reshape(-1, 3, _SIDE, _SIDE)[:, channel]
    return images, labels.astype(np.int64)
