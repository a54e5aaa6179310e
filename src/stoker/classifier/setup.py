"""Builds all that a run needs from its settings and a sample of its data, filling in each default."""

import math
import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.classifier import models, weights
from stoker.classifier.features import features_of
from stoker.classifier.image_stats import ImageStats, default_preprocessing, measure_images
from stoker.classifier.model_file import read_description
from stoker.classifier.models import Architecture
from stoker.classifier.record_splits import PIPE, record_splits
from stoker.classifier.settings import Settings
from stoker.classifier.splits import Splits, choose_splits, hold_out, sources_of
from stoker.conventions import IMAGE
from stoker.data.dataset import Dataset, concat
from stoker.errors import StokerWarning, UsageError, gathered_warnings
from stoker.sources.annotated.finding import refuse_targets
from stoker.sources.arguments import options_from_flags
from stoker.sources.collection import split_named
from stoker.sources.opening import find
from stoker.sources.options import Options
from stoker.train.checkpointing.identity import is_test_split
from stoker.train.trainer import check_sync, has_batch_norm
from stoker.vision.passes import ImageSpec
from stoker.vision.preprocessing import PHOTO_SIDE, SMALL_SIDE, Call, Preprocessing, usual_augmentation

_MOST_SAMPLES, _MOST_VALUES, _LINEAR_LR = 2000, 10**7, 0.01
_FEWEST_STEPS = 16  # in an epoch, so that small datasets still get enough updates


@dataclass(frozen=True)
class Setup:
    """A run that is ready to train: its settings, data, model and preprocessing."""

    settings: Settings  # with the model, augmentation, batch size, learning rate and weight decay filled in
    splits: Splits
    stats: ImageStats
    architecture: Architecture
    model: nn.Module
    preprocessing: Preprocessing
    train_steps: list[Call]
    val_steps: list[Call]
    device: torch.device

    def with_statistics(self, mean: list[float], std: list[float]) -> "Setup":
        """Return a copy that normalises by this mean and deviation."""
        if len(mean) != len(self.preprocessing.mean):  # other data, which is refused once the models are compared
            return self
        train, val = (
            [*steps[:-1], ("Normalize", {"mean": mean, "std": std})] if steps else []
            for steps in (self.train_steps, self.val_steps)
        )
        preprocessing = replace(self.preprocessing, mean=mean, std=std)
        return replace(self, preprocessing=preprocessing, train_steps=train, val_steps=val)


def prepare(settings: Settings, device: torch.device) -> Setup:
    """Open the data, measure it, build the model, and choose every setting that was left open."""
    check_sync(settings.sync, settings.sparsity)
    if settings.momentum is not None and settings.optimizer != "sgd":
        raise UsageError(f"--momentum is for sgd, and the optimizer is {settings.optimizer}. Add --optimizer sgd.")
    if settings.pretrained and settings.weights:
        raise UsageError("--pretrained and --weights each give the starting weights. Choose one.")
    content = weights.read_weights(settings.weights) if settings.weights else None
    saved = read_description(content, settings.weights) if content and settings.weights else None
    name = settings.model or (saved[0].name if saved and not saved[0].is_users else None)
    if name is None and content is not None:
        raise UsageError(f"Say with --model which architecture {settings.weights} belongs to.")
    if name is not None:
        models.check_name(name)

    channels = settings.channels or (saved[0].channels if saved else None)
    splits = _splits(settings, "L" if channels == 1 else "RGB")
    if splits.preview is not None and IMAGE not in splits.preview[0]:
        return _prepare_numeric(settings, splits, device)
    stats = measure_images(splits.preview or splits.train)
    if stats.channels == 1 and channels is None and splits.preview is None and settings.val:
        splits = _splits(settings, "L")  # beside grey arrays, the validation files must be read as grey too
    small = max(stats.size or [stats.short_side]) <= SMALL_SIDE
    name = name or ("cnn" if small and not settings.pretrained else "resnet18")
    channels = _channels(name, channels, stats)

    fine_tuning = settings.pretrained or content is not None
    published = weights.published_preprocessing(name, settings.weights)
    own = saved[1] if saved else published if fine_tuning else None
    candidates = [own] if own else _from_data(name, stats, channels, published)
    if settings.image_size:
        candidates = [candidates[0].resized_to(settings.image_size)]
    imagenet_input = saved[0].imagenet_input if saved else fine_tuning
    for preprocessing in (replace(each, bits=settings.bits) for each in candidates):
        architecture = Architecture(name, len(splits.classes), channels, preprocessing.size, imagenet_input)
        torch.manual_seed(settings.seed % 2**64)
        model = _make_model(architecture, settings, content)
        if (problem := models.trial_run_error(model, architecture)) is None:
            break
    else:
        height, width = architecture.size
        raise UsageError(
            f"{name} cannot classify {height} x {width} images of {channels} channel(s) into "
            f"{architecture.classes} classes: {problem}. Try another --image-size or --model."
        )

    settings = _with_defaults(replace(settings, model=name), stats, preprocessing, _count(splits), fine_tuning)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(f"{name} has no parameters that require a gradient. Unfreeze some.")
    if settings.batch_size == 1 and has_batch_norm(model):
        raise UsageError(f"{name} has batch norm, which cannot learn from one image at a time. Raise --batch-size.")
    assert settings.augment is not None
    train_steps = _steps(splits.train, preprocessing, channels, settings.augment)
    evaluated = concat([splits.val, splits.test]) if splits.test and splits.preview is None else splits.val
    val_steps = _steps(evaluated, preprocessing, channels, "none")
    return Setup(settings, splits, stats, architecture, model, preprocessing, train_steps, val_steps, device)


def _splits(settings: Settings, mode: str) -> Splits:
    """Return the splits. If epochs are to be selected on a test split, hold out validation data instead."""
    with gathered_warnings() as doubts:
        splits = _found_splits(settings, options_from_flags(vars(settings), mode))
    for doubt in doubts:
        warnings.warn(doubt, StokerWarning, stacklevel=1)
    named = [split_named(os.path.basename(each.removeprefix(PIPE).rstrip(os.sep))) for each in settings.val]
    if not (settings.patience or settings.keep_best) or not ("test" in named or is_test_split(splits.val)):
        return splits
    if splits.train._recipe.is_stream:
        raise UsageError("--patience and --keep-best would select on the test split. Give validation data as --val.")
    held = hold_out(splits.train, splits.classes, settings.data[0])
    origin = "held out of the training data, as the test split must not select the model"
    return replace(held, val_origin=origin, preview=splits.preview, test=splits.val)


def _found_splits(settings: Settings, options: Options) -> Splits:
    found = [] if any(each.startswith(PIPE) for each in settings.data) else find(settings.data, options)
    refuse_targets(found, "stoker train")
    if not found or any(collection.is_records for collection in found):
        return record_splits(settings, options)
    if (settings.dtypes and found[0].layout != "manifest") or settings.classes:
        raise UsageError(
            f"--dtype and --classes are for records, and {found[0].location} holds images. Leave them out."
        )
    return choose_splits(found, settings.val, options)


def _count(splits: Splits) -> int:
    """Return the number of training samples. Of a stream, only those in the preview are counted."""
    return len(splits.preview or ()) if splits.train._recipe.is_stream else len(splits.train)


def _prepare_numeric(settings: Settings, splits: Splits, device: torch.device) -> Setup:
    """Prepare a linear model for records that hold numbers instead of images."""
    assert splits.preview is not None
    name = settings.model or "linear"
    for_images = settings.pretrained, settings.weights, settings.image_size, settings.channels, settings.augment
    if name != "linear" or any(for_images):
        raise UsageError("These records hold numbers, not images. Use --model linear, and no options for images.")
    size = sum(np.size(value) for value in splits.preview[0].values())
    features = features_of(list(splits.preview.shuffle().take(max(16, min(_MOST_SAMPLES, _MOST_VALUES // size)))))
    shape = 1, len(features.mean)
    mean, std = features.mean.tolist(), features.std.tolist()
    preprocessing = Preprocessing(shape, None, "none", mean, std, features.fields, settings.dtypes)
    architecture = Architecture(name, len(splits.classes), 1, shape)
    model = models.build(architecture)
    for parameter in model.parameters():  # the loss is convex, so a random start would only have to be undone
        nn.init.zeros_(parameter)
    stats = ImageStats(shape, 1, 1, False, [], [])
    lr = settings.lr if settings.lr is not None or settings.optimizer == "sgd" else _LINEAR_LR
    settings = _with_defaults(replace(settings, model=name, lr=lr), stats, preprocessing, _count(splits), False)
    return Setup(settings, splits, stats, architecture, model, preprocessing, [], [], device)


def _channels(name: str, asked: int | None, stats: ImageStats) -> int:
    """Return how many channels the model takes, or raise if the images cannot give that many."""
    rgb_only = name not in models.BUILT_IN and ":" not in name
    channels = asked or (3 if rgb_only else stats.channels)
    if rgb_only and channels != 3:
        raise UsageError(f"{name} takes 3 channels, not {channels}. Leave --channels out, or use cnn.")
    if channels != stats.channels and (stats.channels, channels) != (1, 3):
        raise UsageError(
            f"The images have {stats.channels} channels, and {name} is to take {channels}. "
            + ("Leave --channels out." if asked else "Use cnn or your own model.")
        )
    return channels


def _from_data(name: str, stats: ImageStats, channels: int, published: Preprocessing | None) -> list[Preprocessing]:
    """Return the preprocessings to try, best first: at the images' own size, then at the model's native one."""
    largest = SMALL_SIDE if name in models.BUILT_IN else min(published.size) if published else PHOTO_SIDE
    mean, std = (values * (channels // len(values)) for values in (stats.mean, stats.std))
    best = default_preprocessing(stats.size, stats.short_side, largest, mean, std)
    native = [best.resized_to(min(published.size))] if published else []
    return native if name.startswith("vit_") else [best, *native]


def _make_model(architecture: Architecture, settings: Settings, content: dict[str, Any] | None) -> nn.Module:
    if settings.pretrained:
        return weights.pretrained(architecture)
    try:
        model = models.build(architecture)
    except (AssertionError, RuntimeError) as error:
        raise UsageError(f"{architecture.name} cannot be built: {error} Try another --image-size.") from error
    if content is not None:
        weights.load_backbone(model, architecture, weights.extract_state_dict(content), str(settings.weights))
    return model


def _with_defaults(
    settings: Settings, stats: ImageStats, preprocessing: Preprocessing, samples: int, fine_tuning: bool
) -> Settings:
    """Return the settings with the augmentation, batch size and optimizer's options filled in."""
    largest_batch = 256 if max(preprocessing.size) <= SMALL_SIDE else 32
    batch_size = min(largest_batch, 2 ** int(math.log2(max(8, samples / _FEWEST_STEPS))))
    lr = (0.05 if settings.optimizer == "sgd" else 1e-3) / (5 if fine_tuning else 1)
    decay = {"sgd": 5e-4, "adam": 0.0, "adamw": 0.01}[settings.optimizer]
    return replace(
        settings,
        augment=settings.augment or usual_augmentation(stats.has_colour, stats.short_side),
        momentum=0.9 if settings.momentum is None and settings.optimizer == "sgd" else settings.momentum,
        batch_size=settings.batch_size or batch_size,
        lr=lr if settings.lr is None else settings.lr,
        weight_decay=decay if settings.weight_decay is None else settings.weight_decay,
    )


def _steps(data: Dataset, preprocessing: Preprocessing, channels: int, augment: str) -> list[Call]:
    """Return the operators that turn this data's images into the model's input."""
    columns = [source.columns[IMAGE] for source in sources_of(data)]
    forms = [ImageSpec.of(column.shape, column.dtype) for column in columns if isinstance(column, np.ndarray)]
    usable = (1, 3) if channels == 3 else (channels,)  # grey can be tripled
    if odd := next((form.channels for form in forms if form.channels not in usable), None):
        raise UsageError(f"Some images have {odd} channels, and the model takes {channels}. Try --channels {odd}.")
    # Any file may differ in size from those that were looked at; an array's images cannot.
    fitted = 0 < len(forms) == len(columns) and all(form[:2] == preprocessing.size for form in forms)
    return preprocessing.steps(augment, channels == 3 and any(form.channels == 1 for form in forms), fitted)
