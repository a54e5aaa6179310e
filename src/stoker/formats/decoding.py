"""The choices in how an encoded image becomes pixels."""

from dataclasses import dataclass

MODES = {"RGB": 3, "L": 1, "RGBA": 4}


@dataclass(frozen=True)
class Decoding:
    mode: str = "RGB"
    exif: bool = True
    scale_deep: bool = True  # or clip images of more than 8 bits, as torchvision does
    draft: int = 0  # if set, a JPEG is decoded at a half, quarter or eighth of its size, with no side below this
