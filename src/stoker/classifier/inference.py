"""Uses a saved model, for `stoker evaluate` and `stoker predict`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import stoker.train  # noqa: F401  (it names the extra to install, if PyTorch is missing)

# isort: split
import numpy as np
import torch
from torch.nn.functional import cross_entropy

from stoker.classifier.features import Features
from stoker.classifier.model_file import read_model
from stoker.classifier.models import build
from stoker.conventions import IMAGE
from stoker.data.dataset import Dataset
from stoker.data.loader import Loader, names_in_last_batch, without_limit_on_skipping
from stoker.errors import DataError, UsageError
from stoker.host.cores import available_cores
from stoker.sources.annotated.finding import refuse_targets
from stoker.sources.arguments import options_from_flags
from stoker.sources.collection import split_named
from stoker.sources.layout import holds_images
from stoker.sources.opening import find, open_split, splits_of
from stoker.sources.options import Options
from stoker.train.distributed.group import device_for

Ranking = list[tuple[str, float]]


class Classifier:
    """A saved model with its preprocessing. `own` names the user's `module:callable`, if it was trained from one."""

    def __init__(self, run: Path, own: str | None, device: str | None, batch_size: int, flags: dict[str, Any]) -> None:
        torch.set_num_threads(min(torch.get_num_threads(), available_cores()))
        stored = read_model(run)
        name, is_users = stored.architecture.name, stored.architecture.is_users
        if is_users != (own is not None) or ":" not in (own or ":"):
            remedy = f"If you trust that code, pass --model {name}." if is_users else "Leave --model out."
            raise UsageError(f"{run} was trained from {name}. {remedy}")
        self._trained = stored.load(build(replace(stored.architecture, name=own)) if own else None)
        self._device, self._batch_size = device_for(device), batch_size
        self._flags = {"dtypes": stored.preprocessing.dtypes, "bits": stored.preprocessing.bits} | flags
        self._trained.model.to(self._device)

    def _options(self, **defaults: Any) -> Options:
        return options_from_flags(defaults | self._flags, self._trained.mode)

    def _batched(self, data: Dataset) -> Dataset:
        steps = self._trained.preprocessing
        if isinstance(steps[0], Features):
            return data.batch(self._batch_size).map(*steps, threadsafe=True)
        return data.map(*steps).batch(self._batch_size)

    def _scores(self, batch: Any) -> torch.Tensor:
        inputs = batch["features" if "features" in batch and IMAGE not in batch else IMAGE]
        try:
            with torch.no_grad():
                return self._trained.model(inputs).float().cpu()  # type: ignore[no-any-return]
        except RuntimeError as error:
            reason = str(error).splitlines()[0].rstrip(".")
            raise DataError(
                f"The model cannot take inputs of shape {tuple(inputs.shape[1:])}: {reason}. Check the data."
            ) from error

    def evaluate(self, locations: list[str], split: str | None, skip: bool) -> dict[str, Any]:
        """Return the loss and the accuracy on a split, overall and by class. Classes are matched by name."""
        found, classes = find(locations, self._options()), self._trained.classes
        refuse_targets(found, "stoker evaluate")
        available = splits_of(found)
        chosen = (split_named(split) or split) if split else available[-1]
        data = open_split(found, chosen)
        if data.classes is None and split is None and len(available) > 2:  # a competition's test split has no labels
            data = open_split(found, chosen := "val")
        ours = _label_mapping(data.classes, classes, locations[0])
        loss, counts, right = 0.0, np.zeros(len(classes), int), np.zeros(len(classes), int)
        on_error: Any = "skip" if skip else "raise"
        with Loader(self._batched(data), device=self._device, pad=False, world_size=1, on_error=on_error) as loader:
            for batch in loader:
                if "label" not in batch:
                    raise DataError(f"{locations[0]} has no labels. Use stoker predict, or a folder for each class.")
                given = batch["label"].cpu().numpy()
                if given.ndim != 1 or (given != given.astype(int)).any() or given.min() < 0 or given.max() >= len(ours):
                    raise DataError(
                        f"{locations[0]} has labels that are not the model's 0 to {len(ours) - 1}. Check it."
                    )
                labels, scores = ours[given.astype(int)], self._scores(batch)
                if labels.min() < 0:
                    unknown = (data.classes or [])[int(given[labels.argmin()])]
                    raise DataError(
                        f"{locations[0]} has the class {unknown!r}, which the model lacks. Rename or remove it."
                    )
                loss += float(cross_entropy(scores, torch.from_numpy(labels), reduction="sum"))
                np.add.at(counts, labels, 1)
                np.add.at(right, labels, scores.argmax(1).numpy() == labels)
        if not (samples := int(counts.sum())):
            raise DataError(f"{locations[0]} holds no samples. Check the data.")
        return {
            "split": chosen if len(available) > 1 else None,
            "samples": samples,
            "loss": loss / samples,
            "accuracy": int(right.sum()) / samples,
            "classes": [
                {"class": name, "samples": count, "accuracy": hits / count}
                for name, count, hits in zip(classes, counts.tolist(), right.tolist(), strict=True)
                if count
            ],
        }

    def predict(self, locations: list[str], top: int) -> Iterator[tuple[str, Ranking | str]]:
        """Yield each sample's name, with its `top` likeliest classes or with the reason why it cannot be read."""
        numeric = isinstance(self._trained.preprocessing[0], Features)
        as_images = not numeric and all(not Path(each).is_dir() or holds_images(Path(each)) for each in locations)
        unlabelled = {} if numeric else {"label": [""]}  # a table of new images may have any other columns
        format = "images" if as_images and "image" not in self._flags else None
        try:
            found = find(locations, self._options(format=format))
        except DataError:
            found = find(locations, self._options(**unlabelled))
        for collection in found:
            for split in collection.splits:
                yield from self._predicted(open_split([collection], split), top)

    def _predicted(self, data: Dataset, top: int) -> Iterator[tuple[str, Ranking | str]]:
        with Loader(self._batched(data), device=self._device, pad=False, world_size=1, on_error="skip") as loader:
            skipped = without_limit_on_skipping(loader)
            for batch in loader:
                yield from self._ranked(batch, names_in_last_batch(loader)(), top)
        yield from ((name, f"{name}: {problem}") for name, problem in skipped.items())

    def _ranked(self, batch: Any, names: list[str], top: int) -> Iterator[tuple[str, Ranking]]:
        classes = self._trained.classes
        shares, labels = self._scores(batch).softmax(1).topk(min(top, len(classes)))
        for name, own_shares, own_labels in zip(names, shares.tolist(), labels.tolist(), strict=True):
            yield name, [(classes[label], share) for label, share in zip(own_labels, own_shares, strict=True)]


def _label_mapping(theirs: list[str] | None, ours: list[str], location: str) -> Any:
    """Return for each label of the data the model's label of that name, or -1. Numbers map to themselves."""
    if theirs is None or (all(map(str.isdecimal, theirs)) and not set(theirs) & set(ours)):
        return np.arange(len(ours))
    if all(map(str.isdecimal, ours)) and not set(theirs) & set(ours):
        raise DataError(
            f"{location} names its classes, such as {theirs[0]!r}, and the model numbers them. Number them."
        )
    return np.array([ours.index(name) if name in ours else -1 for name in theirs])
