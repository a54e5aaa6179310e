"""`stoker train` from start to end: prepare, say what was chosen, train and save."""

import contextlib
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from stoker.data.dataset import Dataset
from stoker.data.loader import Loader, times_of
from stoker.errors import DataError, SampleError, StorageError, UsageError
from stoker.host.atomic import write_json
from stoker.host.cores import available_cores
from stoker.host.launcher import launched_rank
from stoker.record import live
from stoker.train.features import Features
from stoker.train.loop import evaluate, train_epoch
from stoker.train.model_file import save_model
from stoker.train.optimizers import make_optimizer, make_schedule
from stoker.train.preprocessing import Call, describe, operators
from stoker.train.progress import EpochProgress
from stoker.train.record_splits import CheckedLabels
from stoker.train.settings import Settings
from stoker.train.setup import Setup, prepare

METRICS_VERSION = 1
_BUFFER_VALUES = 1 << 26


def set_up(settings: Settings) -> Setup:
    if (ranks := launched_rank()[1]) > 1:
        raise UsageError(f"stoker train runs in one process, but was launched as one of {ranks}. Start it alone.")
    # PyTorch counts the host's cores, and crawls in a container that has fewer.
    torch.set_num_threads(min(torch.get_num_threads(), available_cores()))
    return prepare(settings)


def train(setup: Setup, folder: Path) -> None:
    _introduce(setup, folder)
    try:
        _fit(setup, folder)
    except torch.cuda.OutOfMemoryError as error:
        raise UsageError(f"{setup.device} ran out of memory. Lower --batch-size or --image-size.") from error
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}. Free some space there.") from error


def _loader(setup: Setup, data: Dataset, steps: list[Call], pad: bool) -> Loader:
    settings = setup.settings
    assert settings.batch_size is not None
    look, numbers = setup.splits.look, setup.preprocessing
    # The first use ever of a kernel compiles it. That is start-up, and must not pass for slow data.
    with contextlib.suppress(SampleError):
        list(Loader((look or data).map(*operators(steps)).take(2).batch(2), workers=0))
    batches = data.map(*operators(steps)).batch(settings.batch_size)
    if numbers.fields:
        batches = batches.map(Features(numbers.fields, numbers.mean, numbers.std), threadsafe=True)
    if look is not None:
        batches = batches.map(CheckedLabels(len(setup.splits.classes)), threadsafe=True)
    return Loader(
        batches,
        seed=settings.seed,
        workers="auto" if settings.workers is None else settings.workers,
        device=setup.device,
        on_error=settings.on_error,
        pad=pad,
    )


def _buffer(setup: Setup) -> int:
    """For streams, whose encoded records it holds."""
    size = math.prod(setup.survey.size or [setup.survey.short_side] * 2)
    return max(100, min(10_000, _BUFFER_VALUES // size))


def _size(data: Dataset) -> int | None:
    return None if data._recipe.is_stream else len(data)


def _fit(setup: Setup, folder: Path) -> None:
    epochs: list[dict[str, Any]] = []
    settings, device = setup.settings, setup.device
    model = setup.model.to(device)
    if not setup.architecture.is_users:  # faster convolutions; a user's model may rely on `view`
        model.to(memory_format=torch.channels_last)
    optimizer = make_optimizer(model, settings)
    with (
        _loader(setup, setup.splits.train.shuffle(buffer=_buffer(setup)), setup.train_steps, pad=True) as training,
        _loader(setup, setup.splits.val, setup.val_steps, pad=False) as validation,
    ):
        # Where the steps are not known beforehand, the rate changes with the epochs.
        steps = None if _size(setup.splits.train) is None else len(training)
        schedule = make_schedule(optimizer, settings.schedule, settings.epochs * (steps or 1))
        for epoch in range(1, settings.epochs + 1):
            title = f"epoch {epoch}/{settings.epochs}"
            with EpochProgress(title, steps, (settings.epochs - epoch) * (steps or 0)) as progress:
                trained = train_epoch(model, training, optimizer, schedule if steps else None, device, progress)
                pace = progress.pace()
            if not trained.samples:
                raise DataError(f"Epoch {epoch} had no batch to train on. Check the data.")
            if steps is None:
                schedule.step()
            validated = evaluate(model, validation, device)
            if not validated.samples:
                raise DataError("Every validation image is unreadable. Repair them, or give others with --val.")
            metrics = {
                "epoch": epoch,
                "train_loss": trained.loss(),
                "train_accuracy": trained.accuracy(),
                "val_loss": validated.loss(),
                "val_accuracy": validated.accuracy(),
            }
            if not all(map(math.isfinite, metrics.values())):
                raise UsageError(f"The loss stopped being finite in epoch {epoch}. Lower --lr from {settings.lr:g}.")
            save_model(folder / "model.pt", model, setup.architecture, setup.splits.classes, setup.preprocessing)
            epochs.append(metrics)
            write_json(folder / "metrics.json", _metrics(setup, epochs, trained.samples, validated.samples))
            live.note("epoch", **metrics)
            print(
                f"{title}  loss {trained.loss():.4f}  accuracy {trained.accuracy():.4f}  "
                f"val loss {validated.loss():.4f}  val accuracy {validated.accuracy():.4f}  {pace}",
                flush=True,
            )
        if skipped := len(times_of(training).skipped) + len(times_of(validation).skipped):
            print(f"Skipped {skipped} unreadable image(s), each named above.")


def _metrics(setup: Setup, epochs: list[dict[str, Any]], trained: int, validated: int) -> dict[str, Any]:
    settings = {key: str(v) if isinstance(v, Path) else v for key, v in asdict(setup.settings).items()}
    return {
        "version": METRICS_VERSION,
        "epochs": epochs,
        "train_samples": _size(setup.splits.train) or trained,
        "val_samples": _size(setup.splits.val) or validated,
        "validation": setup.splits.val_origin,
        "settings": settings,
        "train_steps": setup.train_steps,
        "val_steps": setup.val_steps,
    }


def _introduce(setup: Setup, folder: Path) -> None:
    settings, seen, splits, architecture = setup.settings, setup.survey, setup.splits, setup.architecture
    size = f"{seen.size[0]} x {seen.size[1]}" if seen.size else f"mixed sizes (about {seen.short_side} px)"
    fields = setup.preprocessing.fields
    size = f"{architecture.size[1]:,} values" if fields else size

    def amount(data: Dataset) -> str:
        return f"{'a stream of' if _size(data) is None else f'{len(data):,}'} {'records' if fields else 'images'}"

    start = "pretrained" if settings.pretrained else f"from {settings.weights}" if settings.weights else None
    parameters = sum(parameter.numel() for parameter in setup.model.parameters())
    momentum = f", momentum {settings.momentum:g}" if settings.optimizer == "sgd" else ""
    lines = {
        "training": f"{amount(splits.train)} of {size} in {len(splits.classes):,} classes, shuffled",
        "classes": ", ".join(splits.classes[:12]) + ", ..." * (len(splits.classes) > 12),
        "validation": f"{amount(splits.val)}: {splits.val_origin}",
        "model": f"{architecture.name}, {f'{start} with a new head' if start else 'from scratch'}, "
        f"{parameters:,} parameters, on {setup.device}",
        "input": f"{architecture.channels} channel(s), image size {architecture.size[0]} x {architecture.size[1]}",
        "augmentation": f"{settings.augment}: {describe(setup.train_steps[:-1])}".removesuffix(": "),
        "normalisation": f"mean {setup.preprocessing.mean}, std {setup.preprocessing.std}",
        "optimizer": f"{settings.optimizer}, rate {settings.lr:g} ({settings.schedule}){momentum}, weight decay "
        f"{settings.weight_decay:g}, batch {settings.batch_size}, {settings.epochs} epoch(s), seed {settings.seed}",
        "run folder": str(folder),
    }
    if fields:
        lines |= {"input": ", ".join(fields), "normalisation": "each value by its own mean and deviation"}
    print(*(f"{name:<15}{text}" for name, text in lines.items()), "", sep="\n", flush=True)
