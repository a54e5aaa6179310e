"""Small pipelines that between them call every kernel, with the types that usual data gives it.

Each is a function of an empty folder. `stoker warm` runs them to fill the cache.
"""

import importlib.util
import io
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import stoker
from stoker import vision as v
from stoker.formats.example import as_example
from stoker.formats.framing import as_recordio, as_tfrecord
from stoker.sources.arguments import options_from_flags
from stoker.tools.index import build_indexes

_COUNT, _SIDE, _PHOTO_SIZE = 8, 32, (640, 480)
_EXIF_ORIENTATION, _TURNED = 0x0112, 6
_NORMALIZE = v.Normalize(0.5, 0.25)


def _drain(data: Any) -> None:
    with stoker.Loader(data, workers=0) as loader:
        for _ in range(2):  # a cache is read in the second epoch
            list(loader)


def _noise(*shape: int) -> Any:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def _jpeg(number: int) -> bytes:
    exif, file = Image.Exif(), io.BytesIO()
    if number == 0:
        exif[_EXIF_ORIENTATION] = _TURNED
    Image.fromarray(_noise(*_PHOTO_SIZE, 3)).save(file, "JPEG", exif=exif)
    return file.getvalue()


def _class_folders(folder: Path) -> Path:
    for number in range(_COUNT):
        (path := folder / "photos" / "ab"[number % 2] / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_jpeg(number))
    return folder / "photos"


def _small_images() -> Any:
    return stoker.source({"image": _noise(_COUNT, _SIDE, _SIDE, 3), "label": np.arange(_COUNT) % 2})


def photos(folder: Path) -> None:
    """Load JPEG files before and after they are indexed, and from a cache of decoded images."""
    root = _class_folders(folder)
    for is_indexed in (False, True):
        if is_indexed:
            build_indexes([str(root)], options_from_flags({}))
        for ending in ([], [_NORMALIZE]):
            _drain(stoker.open(root).shuffle().map(v.RandomResizedCrop(_SIDE), *ending).batch(4))
    for ending in ([], [_NORMALIZE]):
        _drain(stoker.open(root).map(v.CenterCrop(_SIDE), *ending).batch(4))
    _drain(stoker.open(root).cache().shuffle().map(v.RandomResizedCrop(_SIDE), _NORMALIZE).batch(4))
    _drain(stoker.source([{"image": _jpeg(1)}]).map(v.Decode(), v.RandomResizedCrop(_SIDE)))
    stoker.open(root)[0]


def small_images(_: Path) -> None:
    """Crop images from an array, in a shuffled order and a weighted one."""
    _drain(_small_images().shuffle().map(v.RandomCrop(_SIDE, padding=4), _NORMALIZE).batch(4))
    _drain(_small_images().map(v.RandomCrop(_SIDE, padding=4, padding_mode="reflect"), _NORMALIZE).batch(4))
    _drain(_small_images().sample("balanced").map(v.RandomCrop(_SIDE, padding=4)).batch(4))


def float_images(_: Path) -> None:
    """Crop, resize and lay out images that are floats already."""
    data = stoker.source({"image": _noise(_COUNT, 3, _SIDE, _SIDE).astype(np.float32)})
    for step in (v.RandomResizedCrop(_SIDE), v.RandomCrop(_SIDE, padding=4), v.ToDtype("float32", channels_last=True)):
        _drain(data.map(step).batch(4))


def sixteen_bits(dtype: str, folder: Path) -> None:
    """Write batches of 16-bit floats, from arrays and from JPEG files."""
    for step in (v.RandomResizedCrop(_SIDE), v.RandomCrop(_SIDE, padding=4)):
        for channels_last in (False, True):
            _drain(_small_images().map(step, _NORMALIZE, v.ToDtype(dtype, channels_last=channels_last)).batch(4))
    _drain(_small_images().map(_NORMALIZE, v.RandomErasing(1), v.ToDtype(dtype)).batch(4))
    files = stoker.open(_class_folders(folder))
    for crop in (v.RandomResizedCrop(_SIDE), v.CenterCrop(_SIDE)):
        _drain(files.map(crop, _NORMALIZE, v.ToDtype(dtype)).batch(4))


def policies(_: Path) -> None:
    """Apply the policies of automatic augmentation."""
    _drain(_small_images().map(v.RandAugment(), v.TrivialAugmentWide()).batch(4))


def warps(_: Path) -> None:
    """Rotate and shear images, before and after they become floats."""
    _drain(_small_images().map(v.RandomAffine(10), _NORMALIZE, v.RandomRotation(10)).batch(4))


def colours(_: Path) -> None:
    """Apply the operators of self-supervised views."""
    steps = v.RandomApply([v.ColorJitter(0.4, 0.4, 0.4, 0.1)]), v.GaussianBlur(3), v.RandomSolarize(128, 1)
    _drain(_small_images().map(*steps, v.RandomGrayscale()).batch(4))


def regularisers(_: Path) -> None:
    """Erase, mix and whiten images."""
    data = _small_images().map(v.RandomErasing(1), v.CenterCrop(4), _NORMALIZE, v.RandomErasing(1))
    _drain(data.batch(4).map(v.MixUp(num_classes=2), v.CutMix(num_classes=2)))
    _drain(data.map(v.ZCAWhitening().fit(data)).batch(4))


def targets(folder: Path) -> None:
    """Move masks of the usual types, boxes, keypoints and outlines with their images."""
    root = _class_folders(folder)
    person = {"image_id": 0, "category_id": 1, "bbox": [1, 1, 8, 8], "keypoints": [2, 2, 2]}
    coco = {
        "images": [{"id": 0, "file_name": "b/1.jpg", "height": _PHOTO_SIZE[0], "width": _PHOTO_SIZE[1]}],
        "annotations": [person | {"segmentation": [[1, 1, 9, 1, 9, 9]]}],
        "categories": [{"id": 1, "name": "person"}],
    }
    (file := root / "coco.json").write_text(json.dumps(coco))
    _drain(stoker.open(file, task="instances").map(v.LetterBox(_SIDE), _NORMALIZE).batch(1))
    _drain(stoker.open(file, task="keypoints").map(v.Resize(_SIDE), v.RandAugment()).batch(1))
    for dtype in (np.uint8, np.uint16, np.int32, np.int64):
        fields = {"image": _noise(_COUNT, _SIDE, _SIDE, 3), "mask": _noise(_COUNT, _SIDE, _SIDE).astype(dtype)}
        _drain(stoker.source(fields).map(v.RandomCrop(_SIDE, padding=4), v.RandomRotation(10)).batch(4))


def records(folder: Path) -> None:
    """Read Examples that are alike and others that vary, in both framings, and from object storage."""
    import fsspec

    jpeg = _jpeg(1)
    alike = [{"values": np.zeros(3, np.float32), "label": np.array([n % 2])} for n in range(_COUNT)]
    varied = [{"tokens": np.arange(n + 1), "values": np.zeros(n + 1, np.float32)} for n in range(_COUNT)]
    images = [{"image": [jpeg], "label": np.array([n % 2])} for n in range(_COUNT)]
    for name, rows in (("alike", alike), ("varied", varied), ("images", images)):
        for suffix, frame in ((".tfrecord", as_tfrecord), (".rec", as_recordio)):
            (path := folder / (name + suffix)).write_bytes(b"".join(frame(as_example(row)) for row in rows))
            fsspec.filesystem("memory").pipe(url := f"memory://{folder.name}/{path.name}", path.read_bytes())
            for data in (stoker.open(path).shuffle(), stoker.open(url).shuffle()):
                data = data.map(v.RandomResizedCrop(_SIDE)) if rows is images else data
                _drain(data if rows is varied else data.batch(4))


def tokens(folder: Path) -> None:
    """Pack, bucket and mix documents from files of the usual types."""
    for dtype in ("uint16", "int32", "uint32"):
        (np.arange(_COUNT * _SIDE) % _COUNT).astype(dtype).tofile(path := folder / f"{dtype}.bin")
        data = stoker.open(path, dtypes={"input_ids": dtype}, eos=0).shuffle()
        _drain(stoker.mix([data.pack(_SIDE), data.pack(_SIDE, "best_fit")], [1000, 1]).take(1000).batch(100))
    _drain(data.bucket(_SIDE))


def drop_in(folder: Path) -> None:
    """Load torchvision's ImageFolder, and a dataset of the user's own, through the drop-in DataLoader."""
    import torch
    from torchvision import datasets
    from torchvision.transforms import v2

    from stoker.torch import DataLoader
    from stoker.torch.fusion import fetch

    class OwnDataset(datasets.ImageFolder):  # type: ignore[misc]
        def __getitem__(self, index: int) -> Any:
            return self.transform(Image.open(self.samples[index][0]).convert("RGB"))

    root, floats = _class_folders(folder), [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.25])]
    fetch.load_kernels_if_worth_it(math.inf)
    for kind in (datasets.ImageFolder, OwnDataset):
        for crop in (v2.RandomResizedCrop(_SIDE), v2.RandomCrop(_SIDE)):
            list(DataLoader(kind(root, v2.Compose([crop, v2.RandomHorizontalFlip(), *floats])), 4, num_workers=0))


def drop_in_operators(_: Path) -> None:
    """Load the kernels that stand in for the operators of Pillow and torchvision. Each runs its own trial."""
    importlib.import_module("torchvision.transforms.v2")
    importlib.import_module("stoker.torch.fusion.operators")
    for load in list(importlib.import_module("stoker.torch.fusion.fetch").further_kernels.values()):
        load()


def pipelines() -> dict[str, Callable[[Path], None]]:
    """Return by name those that the installed packages allow. The longest come first."""
    with_torch = {"the drop-in's operators": drop_in_operators, "the drop-in": drop_in}
    return {
        "photos": photos,
        "augmentation policies": policies,
        "records": records,
        "small images": small_images,
        **(with_torch if importlib.util.find_spec("torchvision") else {}),
        "masks, boxes and keypoints": targets,
        "colour operators": colours,
        "warps": warps,
        "tokens": tokens,
        "float images": float_images,
        "erasing, mixing and whitening": regularisers,
        "float16": partial(sixteen_bits, "float16"),
        "bfloat16": partial(sixteen_bits, "bfloat16"),
    }
