"""`stoker train`."""

import os
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stoker.cli.records import Dtypes, dtypes_of
from stoker.errors import UsageError


class Augment(StrEnum):
    none = "none"
    flip = "flip"
    crop = "crop"
    resized_crop = "resized-crop"


class Optimizer(StrEnum):
    sgd = "sgd"
    adam = "adam"
    adamw = "adamw"


class Schedule(StrEnum):
    constant = "constant"
    step = "step"
    cosine = "cosine"


class OnError(StrEnum):
    stop = "raise"
    skip = "skip"


def with_pretrained_name(arguments: list[str]) -> list[str]:
    """`--pretrained` is a flag that may also name the weights, which Typer cannot declare."""
    words = [
        part for word in arguments for part in (word.split("=", 1) if word.startswith("--pretrained=") else [word])
    ]
    if "--pretrained" in words[:-1]:
        at = words.index("--pretrained") + 1
        data_came_first = not words[1].startswith("-") and not os.path.exists(words[at])
        if words[at].startswith("timm/") or (data_came_first and not words[at].startswith("-")):
            words.insert(at, "--pretrained-name")
    return words


def train(
    data: Annotated[
        list[str],
        Argument(
            metavar="DATA...",
            help="A path, pattern or URL, pipe:CHANNEL, or digits, cifar10, fashion-mnist or bloodmnist.",
        ),
    ],
    val: Annotated[
        list[str] | None,
        Option(metavar="DATA", help="Default: the val split, else the test split, else a tenth held out."),
    ] = None,
    format: Annotated[str | None, Option(metavar="NAME", help="As for stoker.open. Default: recognised.")] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="cnn, linear, a torchvision classifier, timm/NAME or module:callable. "
            "Default: cnn up to 64 px, else resnet18.",
        ),
    ] = None,
    pretrained: Annotated[
        bool,
        Option(
            "--pretrained",
            help="Fine-tune the model's published weights. A name may follow, such as timm/resnet18.a1_in1k.",
        ),
    ] = False,
    pretrained_name: Annotated[str | None, Option(hidden=True)] = None,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="Fine-tune from a state dict, safetensors or a model.pt.")
    ] = None,
    image_size: Annotated[int | None, Option(min=1, help="The side of the model's input, in pixels.")] = None,
    channels: Annotated[int | None, Option(min=1, help="1 reads image files as grey; 3 triples grey.")] = None,
    augment: Annotated[
        Augment | None,
        Option(help="Default: none for grey images, crop for small ones, resized-crop for photos."),
    ] = None,
    epochs: Annotated[int, Option(min=1, help="Passes over the training data.")] = 10,
    batch_size: Annotated[
        int | None, Option(min=1, help="Default: 256 up to 64 px, else 32; less for little data.")
    ] = None,
    optimizer: Annotated[Optimizer, Option(help="The update rule.")] = Optimizer.adam,
    lr: Annotated[
        float | None, Option(min=0, max=1e30, help="Default: 0.001, or 0.05 for sgd; a fifth of that to fine-tune.")
    ] = None,
    momentum: Annotated[float | None, Option(min=0, max=1, help="For sgd. Default: 0.9.")] = None,
    weight_decay: Annotated[
        float | None, Option(min=0, help="Default: 0 for adam, 0.01 for adamw, 0.0005 for sgd.")
    ] = None,
    schedule: Annotated[
        Schedule, Option(help="step cuts the rate to a tenth after 80% of the steps.")
    ] = Schedule.cosine,
    seed: Annotated[int, Option(help="Decides the first weights, the order and the augmentation.")] = 0,
    device: Annotated[str | None, Option(metavar="NAME", help="Default: cuda, else mps, else cpu.")] = None,
    workers: Annotated[int | None, Option(min=0, help="Loader threads. Default: tuned.")] = None,
    on_error: Annotated[OnError, Option(help="skip leaves unreadable images out, up to 1%.")] = OnError.stop,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. Default: a new one under runs/.")] = None,
    dtype: Dtypes = None,
    classes: Annotated[int | None, Option(min=2, help="How many there are, where a stream cannot tell.")] = None,
    root: Annotated[
        Path | None, Option(metavar="DIR", help="For pipe:CHANNEL. Default: SAGEMAKER_BASE_DIR, else /opt/ml.")
    ] = None,
) -> None:
    """Train a classifier, and say where the time went."""
    began = time.time()
    if pretrained_name and model and model.split("/")[-1].split(".")[0] != pretrained_name.split("/")[-1].split(".")[0]:
        raise UsageError(f"--pretrained {pretrained_name} names another model than --model {model}. Drop one.")
    from stoker.tools import training
    from stoker.train.settings import Settings

    settings = Settings(
        data=data,
        val=val or [],
        format=format,
        model=pretrained_name or model,
        pretrained=pretrained,
        weights=weights,
        image_size=image_size,
        channels=channels,
        augment=augment and augment.value,
        epochs=epochs,
        batch_size=batch_size,
        optimizer=optimizer.value,
        lr=lr,
        momentum=momentum,
        weight_decay=weight_decay,
        schedule=schedule.value,
        seed=seed,
        device=device,
        workers=workers,
        on_error="skip" if on_error is OnError.skip else "raise",
        out=out,
        dtypes=dtypes_of(dtype),
        classes=classes,
        root=root,
    )
    training.train(settings, began)
