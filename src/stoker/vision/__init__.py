"""Image operators for `Dataset.map`, with torchvision's names, arguments and random distributions.

They act on a sample's "image": uint8 H x W x C, or float32 C x H x W once `Normalize` has run. Geometric ones
move its "mask", "masks", "boxes" and "keypoints" too.
"""

from stoker.vision.fields import Fields
from stoker.vision.ops.affine import RandomAffine, RandomRotation
from stoker.vision.ops.apply import Apply
from stoker.vision.ops.augment import RandAugment, RandomErasing, TrivialAugmentWide
from stoker.vision.ops.blur import GaussianBlur
from stoker.vision.ops.color import (
    RGB,
    ColorJitter,
    Grayscale,
    RandomGrayscale,
    RandomPhotometricDistort,
    RandomSolarize,
)
from stoker.vision.ops.decode import Decode
from stoker.vision.ops.detection.boxes import RandomIoUCrop, SanitizeBoundingBoxes
from stoker.vision.ops.detection.mosaic import Mosaic
from stoker.vision.ops.detection.sizing import LetterBox, RandomShortestSize, RandomZoomOut, ScaleJitter
from stoker.vision.ops.geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from stoker.vision.ops.mixing import CutMix, MixUp, RandomChoice
from stoker.vision.ops.normalize import Normalize, ToDtype
from stoker.vision.ops.random_apply import RandomApply
from stoker.vision.ops.views import Views
from stoker.vision.ops.whitening import ZCAWhitening

__all__ = [
    "RGB",
    "Apply",
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "Decode",
    "Fields",
    "GaussianBlur",
    "Grayscale",
    "LetterBox",
    "MixUp",
    "Mosaic",
    "Normalize",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomIoUCrop",
    "RandomPhotometricDistort",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "ToDtype",
    "TrivialAugmentWide",
    "Views",
    "ZCAWhitening",
]


def __getattr__(name: str) -> object:
    hints = {
        "ToTensor": "Normalize does its work; Normalize(0, 1) only converts",
        "Compose": "pass each operator as an argument of map, or wrap torchvision's in Apply",
    }
    raise AttributeError(f"stoker.vision has no {name}: {hints.get(name, 'it has ' + ', '.join(__all__))}.")
