"""Decode images whose values are classes. Nothing is scaled, and colours count only if a legend names them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from stoker.errors import DataError
from stoker.formats.images import pillow

_NEAR, _MOST_BETWEEN = 64, 0.02  # JPEG leaves a black and white picture within so many levels, but for such a share
IGNORED = 255  # marks pixels of no class
# Pascal VOC's palette deals the bits of an index out to red, green and blue, from their highest bit down.
VOC_COLOURS = tuple(
    tuple(sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3))
    for index in range(256)
)


class Legend(NamedTuple):
    """The class that each value of a mask stands for, and the colour of each if masks may be in colours."""

    file: str
    classes: tuple[str, ...]
    colours: tuple[tuple[int, ...], ...] = ()
    has_indices: bool = False  # a palette's indices are the classes, whatever its colours


def decode_mask(
    data: bytes, exif: bool = True, legend: Legend | None = None, only_colours: bool = False
) -> NDArray[Any]:
    """Return the H x W values of an encoded mask, or raise a DataError that says what is wrong.

    With `only_colours`, the legend is used only for a mask that is stored as red, green and blue.
    """
    if not data:
        raise DataError("the file is empty. Replace or remove it.")
    with pillow.faults_explained(data):
        image = pillow.opened(data)
        is_lossy = image.format == "JPEG"
        pillow.load(image, exif)
        if is_lossy:
            image = Image.fromarray(_black_and_white(np.asarray(image.convert("L"))))
        if legend is None or (only_colours and not image.mode.startswith("RGB")):
            return values_of(image)
        classes = _by_colour(image, legend)
        return _checked(values_of(image), legend) if classes is None else classes


def _by_colour(image: Image.Image, legend: Legend) -> NDArray[Any] | None:
    """Return the class of each pixel's colour, or None if the mask's values are the classes themselves."""
    is_rgb, are_grey = image.mode.startswith("RGB"), all(len(set(each)) == 1 for each in legend.colours)
    may_be_colours = is_rgb or (image.mode == "P" and not legend.has_indices) or (image.mode in ("1", "L") and are_grey)
    if not (legend.colours and may_be_colours):
        return None
    # Masks are long runs of one colour, so only the first pixel of each is looked up.
    colours = np.asarray(image.convert("RGBA")).view("<u4").reshape(-1) & 0xFFFFFF
    starts = np.append(0, np.flatnonzero(colours[1:] != colours[:-1]) + 1)
    used, firsts, kinds = np.unique(colours[starts], return_index=True, return_inverse=True)
    levels = [(each & 255, each >> 8 & 255, each >> 16) for each in used.tolist()]
    label_of = {VOC_COLOURS[IGNORED]: IGNORED} | {colour: label for label, colour in enumerate(legend.colours)}
    if unknown := [n for n, colour in enumerate(levels) if colour not in label_of]:
        if not is_rgb or all(len(set(each)) == 1 for each in levels):
            return None
        y, x = divmod(int(starts[firsts[unknown[0]]]), image.width)
        raise DataError(
            f"it has the colour {levels[unknown[0]]} at ({x}, {y}), which is an unknown class: {legend.file} does not "
            "list it. Add it there, or save the mask without smoothing."
        )
    for colour in (colour for colour in levels if legend.colours.count(colour) > 1):
        names = [name for name, own in zip(legend.classes, legend.colours, strict=True) if own == colour]
        raise DataError(f"it has the colour {colour}, which {legend.file} gives to {names}. Give each its own.")
    labels = np.array([label_of[colour] for colour in levels], np.min_scalar_type(len(legend.classes) - 1))
    return np.repeat(labels[kinds], np.diff(starts, append=len(colours))).reshape(image.height, image.width)


def _checked(values: NDArray[Any], legend: Legend) -> NDArray[Any]:
    if (is_unknown := (values >= len(legend.classes)) & (values != IGNORED)).any():
        raise DataError(
            f"it has the value {values[is_unknown][0]}, which is an unknown class: {legend.file} has 0 to "
            f"{len(legend.classes) - 1}. Correct the one or the other."
        )
    return values


def shown_size(data: bytes, exif: bool) -> tuple[int, int]:
    """Return the height and width that an encoded image decodes to, going by its header."""
    with pillow.faults_explained(data):
        image = pillow.opened(data)
        # Pillow would decode a PNG to look for a tag behind its pixels.
        may_turn = exif and (image.format != "PNG" or b"eXIf" in data or "Raw profile type exif" in image.info)
        is_turned = (
            may_turn and image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)
        )
        return (image.width, image.height) if is_turned else (image.height, image.width)


def values_of(image: Image.Image) -> NDArray[Any]:
    """Return a mask's values: a palette's indices, or grey levels of any depth, also if they are stored as colours."""
    values = np.array(image)
    if values.ndim == 3:
        colours = values[..., :3] if values.shape[2] > 2 else values[..., :1]
        if (colours != colours[..., :1]).any():
            raise DataError(
                "it has colours, and which class each stands for cannot be known. Put a labelmap.txt beside its "
                "folder, with a line such as cat:128,0,0:: for each class, or save it with a palette or in grey levels."
            )
        alpha = values[..., -1] if image.mode.endswith("A") else None
        if alpha is not None and np.ptp(alpha) and not np.ptp(colours):
            raise DataError("its picture is only in its transparency. Save it in grey levels.")
        return np.ascontiguousarray(colours[..., 0])
    if image.format == "GIF" and image.mode == "P":  # its writers renumber the palette, file by file
        shown = np.asarray(image.convert("RGBA"))[..., :3]
        if (shown == (levels := shown[..., 0])[..., None]).all():
            return levels >> 7 if np.isin(levels, (0, 255)).all() else levels.copy()
    if image.mode == "I" and image.format in ("PNG", "PPM"):
        return values.astype(np.uint16)
    return values.astype(np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="), copy=False)


def _black_and_white(levels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Undo what JPEG has done to a mask of 0 and 255. Any other mask is beyond repair."""
    is_between = (levels >= _NEAR) & (levels <= 255 - _NEAR)
    if is_between.mean() > _MOST_BETWEEN or 0 < levels.max() < 255 - _NEAR:
        raise DataError("it is a JPEG, which has changed its values, and it is not black and white. Save it as PNG.")
    return (levels >> 7) * np.uint8(255)
