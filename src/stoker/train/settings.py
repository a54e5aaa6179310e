"""What a training run is asked to do. None means "choose from the data"."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Settings:
    data: list[str]
    val: list[str]
    format: str | None
    model: str | None
    pretrained: bool
    weights: Path | None
    image_size: int | None
    channels: int | None
    augment: str | None
    epochs: int
    batch_size: int | None
    optimizer: str
    lr: float | None
    momentum: float | None
    weight_decay: float | None
    schedule: str
    seed: int
    device: str | None
    workers: int | None
    on_error: Literal["raise", "skip"]
    out: Path | None
    dtypes: dict[str, str]
    classes: int | None
    root: Path | None
