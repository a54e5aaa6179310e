"""Reads every sample once for `stoker inspect`, and says what the data holds and what is wrong with it."""

import os
from array import array
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.dataset import Dataset
from stoker.data.loader import Loader, without_limit_on_skipping
from stoker.errors import DataError, SampleError, gathered_warnings, warn
from stoker.host.progress import progress
from stoker.sources.annotated.reporting import unreported
from stoker.sources.collection import Collection
from stoker.sources.layout import is_image, is_image_file
from stoker.sources.opening import every_split, find, open_split
from stoker.sources.options import Options
from stoker.storage.file_list import FileList
from stoker.storage.files import printable, walk
from stoker.text import Tokenize
from stoker.tools.inspecting.examine import Examine, SampleFacts
from stoker.tools.inspecting.target_figures import TargetFigures
from stoker.tools.inspecting.token_figures import token_figures

VERSION = 1
_AT_ONCE, _NO_LABEL, _MOST_KINDS = 64, -1, 20


class _Split:
    """Reads one split, keeping its totals and only a name, a digest and a label for each sample."""

    def __init__(self, data: Dataset, title: str) -> None:
        self.classes, self.names, self.digests, self.labels = data.classes, FileList(), bytearray(), array("q")
        self._recipe = data._recipe
        self._sizes, self._formats = Counter[tuple[int, int]](), Counter[str]()
        self._fields: dict[str, Counter[str]] = {}
        self._moments: dict[int, Any] = {}
        self._channels, self._has_colour = Counter[int](), False
        self._targets = TargetFigures(data)
        loader = Loader(data.map(Examine()).batch(_AT_ONCE, collate=list), world_size=1, pad=False, on_error="skip")
        self._unreadable, self._cut_short = without_limit_on_skipping(loader), None
        self._count = None if data._recipe.is_stream else len(data)
        with loader, progress(title, self._count) as advance:
            try:
                for batch in loader:
                    for sample in batch:
                        self._add(sample["facts"])
                    advance(len(batch))
            except DataError as error:  # a stream cannot be read past its damage
                self._cut_short = str(error)

    def _add(self, facts: SampleFacts) -> None:
        self.names.append(os.fsdecode(facts.name.encode(errors="backslashreplace")))
        self.digests += facts.digest
        self.labels.append(facts.label if facts.label is not None and 0 <= facts.label < 2**63 else _NO_LABEL)
        for field, kind in facts.fields:
            self._fields.setdefault(field, Counter())[kind] += 1
        if facts.targets is not None:
            self._targets.add(facts.targets)
        if facts.size is not None:
            channels = facts.moments.shape[1]
            self._sizes[facts.size] += 1
            self._formats[facts.format] += 1
            self._channels[channels] += 1
            self._moments[channels] = self._moments.get(channels, 0) + facts.moments
            self._has_colour |= facts.has_colour

    def class_of(self, label: int) -> str | None:
        return None if label == _NO_LABEL else self.classes[label] if label < len(self.classes or ()) else str(label)  # type: ignore[index]

    def _class_counts(self) -> dict[int, int]:
        """Return the samples of each class or tag. Labels that measure something have no classes."""
        columns = (getattr(source, "columns", {}).get("label") for source, _ in self._recipe.paths())
        targets = [
            each for each in columns if isinstance(each, np.ndarray) and (each.ndim > 1 or each.dtype.kind == "f")
        ]
        if not targets and set(self.labels) == {_NO_LABEL}:  # records with a vector of labels, or none
            return {}
        if not targets:
            return dict.fromkeys(range(len(self.classes or ())), 0) | Counter(self.labels)
        are_tags = all(
            each.shape[1:] == (len(self.classes or ()),) and np.isin(each, (-1, 0, 1)).all() for each in targets
        )
        return dict(enumerate((np.concatenate(targets) == 1).sum(axis=0).tolist())) if are_tags else {}

    def summary(self) -> dict[str, Any]:
        counts = self._class_counts()
        labels = sorted(counts.keys() - {_NO_LABEL})
        return {
            "samples": self._count or len(self.labels) + len(self._unreadable),
            "readable": len(self.labels),
            "class_counts": {self.class_of(label): counts[label] for label in labels},
            "fields": {field: dict(kinds.most_common(_MOST_KINDS)) for field, kinds in self._fields.items()},
            "images": self._images() if self._sizes else None,
            "unreadable": [{"sample": name, "problem": problem} for name, problem in self._unreadable.items()],
            "cut_short": self._cut_short,
        } | self._targets.summary()

    def _images(self) -> dict[str, Any]:
        sides = np.repeat(list(self._sizes), list(self._sizes.values()), axis=0)
        [(channels, count)] = self._channels.most_common(1)
        mean, square = self._moments[channels] / count

        def spread(values: Any) -> dict[str, int]:
            return {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())}

        def rounded(values: Any) -> list[float | None]:
            return [float(f"{value:.4g}") if np.isfinite(value) else None for value in values]

        return {
            "height": spread(sides[:, 0]),
            "width": spread(sides[:, 1]),
            "distinct_sizes": len(self._sizes),
            "sizes": {f"{height} x {width}": n for (height, width), n in self._sizes.most_common(_MOST_KINDS)},
            "formats": dict(self._formats.most_common()),
            "channels": channels,
            "has_colour": self._has_colour,
            "mean": rounded(mean),
            "std": rounded(np.sqrt(np.maximum(square - mean**2, 0))),
        }


def inspect(
    data: list[str], options: Options, tokenize: Tokenize | None = None, length: int = 2048
) -> tuple[list[Collection], dict[str, Any]]:
    """Return the datasets at these locations, and the contents of `stoker inspect --json`."""
    with gathered_warnings() as warnings, unreported():
        options = replace(options, any_columns=True)
        found = find(data, options)
        opened = {name: open_split(found, name) for name in every_split(found)}
        result = _inspected(found, opened)
        for name, split in result["splits"].items():
            samples = opened[name]
            if tokenize is not None or "input_ids" in split["fields"] or _is_unbroken(samples):
                if samples._recipe.is_stream:  # compressed text has lengths once it is indexed
                    samples = open_split(find(data, replace(options, only_streams=False)), name)
                split |= _tokens_of(samples, tokenize, length)
    return found, result | {"warnings": warnings}


def _tokens_of(data: Dataset, tokenize: Tokenize | None, length: int) -> dict[str, Any]:
    """Return a split's figures on tokens, unless they cannot be counted."""
    try:
        figures = token_figures(data if tokenize is None else data.map(tokenize), length)
    except (DataError, SampleError) as error:
        warn(f"The tokens cannot be counted: {error}")
        return {}
    return {"tokens": figures, "samples": len(data)} if figures else {}


def _is_unbroken(data: Dataset) -> bool:
    """Whether a sample is a whole file of tokens, which may be far too large to examine."""
    return any(getattr(source, "is_unbroken", False) for source, _ in data._recipe.paths())


def _inspected(found: list[Collection], opened: dict[str, Dataset]) -> dict[str, Any]:
    splits = {
        name: _Split(data.take(0) if _is_unbroken(data) else data, f"Reading {name}") for name, data in opened.items()
    }
    summaries = {name: split.summary() for name, split in splits.items()}
    groups = _equal_samples(splits)
    within = ([each for each in group if each["split"] == name] for group in groups for name in splits)
    return {
        "version": VERSION,
        "data": [collection.location for collection in found],
        "layout": ", ".join(dict.fromkeys(filter(None, _layouts(found, list(opened.values()))))),
        "classes": next((split.classes for split in splits.values() if split.classes), None),
        "splits": summaries,
        "usage": [each._asdict() for collection in found for each in dict.fromkeys(collection.usage)],
        "passed_over": _passed_over(found),
        "duplicates": [group for group in within if len(group) > 1],
        "leaks": [group for group in groups if group[0]["split"] == "train" != group[-1]["split"]],
    }


def _layouts(found: list[Collection], opened: list[Dataset]) -> list[str]:
    sources = (getattr(source, "items", source) for data in opened for source, _ in data._recipe.paths())
    framings = [shard.framing for source in sources for shard in getattr(source, "shards", ())]
    return [*(collection.layout for collection in found), *framings]


def _passed_over(found: list[Collection]) -> dict[str, dict[str, Any]]:
    """Count, by extension, the files in local image folders that are not taken for images."""
    kinds: dict[str, dict[str, Any]] = {}
    explained = {usage.what.partition(", column")[0] for each in found for usage in each.usage if usage.used}
    for top in (each.location for each in found if each.layout in ("folder", "images")):
        for folder, names in walk(Path(top)) if os.path.isdir(top) else ():
            for path in (Path(folder, name) for name in names if not is_image(name) and name != "param.json"):
                if printable(path) not in explained and not is_image_file(path):
                    kind = kinds.setdefault(printable(path.suffix.lower()), {"count": 0, "example": printable(path)})
                    kind["count"] += 1
    return dict(sorted(kinds.items(), key=lambda item: -item[1]["count"]))


def _equal_samples(splits: dict[str, _Split]) -> list[list[dict[str, Any]]]:
    """Return the groups of equal samples, each in the order of the splits and then of their samples."""
    digests = np.frombuffer(b"".join(split.digests for split in splits.values()), "V16")
    _, firsts, kinds, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    names, starts = list(splits), np.cumsum([0, *(len(split.labels) for split in splits.values())])
    groups: dict[int, list[dict[str, Any]]] = {}
    for position in np.flatnonzero(counts[kinds] > 1).tolist():
        number = int(np.searchsorted(starts, position, "right")) - 1
        split, index = splits[names[number]], position - int(starts[number])
        label = split.class_of(split.labels[index])
        entry = {"split": names[number], "sample": split.names.name(index), "class": label}
        groups.setdefault(int(firsts[kinds[position]]), []).append(entry)
    return list(groups.values())
