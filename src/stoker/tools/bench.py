"""Measures how fast data can be loaded: by stage, and over a sweep of workers and batch sizes."""

import contextlib
import os
import re
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

from stoker.conventions import IMAGE
from stoker.data.dataset import Dataset
from stoker.data.engine import Engine
from stoker.data.loader import Loader
from stoker.data.spec.recipe import Batch, Recipe
from stoker.errors import UsageError
from stoker.host.cores import available_cores
from stoker.report.data.sweep import Point
from stoker.sources.arguments import options_from_flags
from stoker.sources.opening import find, open_split

Make = Callable[[int, str, int | None], Any]  # (batch size, kind, workers) gives a loader
_SMALL_SIDE, _LONGEST_TUNING_S, _CALM_S = 64, 12.0, 1.5


def subject_of(name: str, size: int, flags: dict[str, Any]) -> tuple[Make, list[str], int | None, str]:
    """Resolve a path or a `module:callable` into what is to be measured.

    Returns a function that makes its loaders, the kinds of worker worth a sweep, its own batch size, and a description.
    """
    target = re.fullmatch(r"(.+):([A-Za-z_]\w*)", name)
    if os.path.exists(name) or target is None:
        data, steps = _usual_pipeline(open_split(find(name, options_from_flags(flags)), None), size)
        return _ours(data), ["threads"], None, f"{name}, shuffled, with {steps}"
    made = _call(*target.groups())
    made = Dataset(made._recipe) if isinstance(made, Loader) else made
    if isinstance(made, Dataset):
        batch = made._recipe.around_batch()[1]
        kinds = ["threads", "processes"] if made._recipe.has_guarded_code else ["threads"]
        return _ours(made), kinds, batch.size if batch else None, name
    torchs = sys.modules.get("torch.utils.data")
    if torchs is None or not isinstance(made, torchs.Dataset | torchs.DataLoader):
        raise UsageError(f"{name} returned a {type(made).__name__}. Return a Dataset or a loader, Stoker's or torch's.")
    given = made if isinstance(made, torchs.DataLoader) else torchs.DataLoader(made, None)
    if given.batch_size is None and given.batch_sampler is not None:
        raise UsageError(f"{name} has a batch_sampler, so its batch size cannot be varied. Return one without it.")
    options = {"collate_fn": given.collate_fn, "worker_init_fn": given.worker_init_fn} if given.batch_sampler else {}

    def make(batch_size: int, _: str, workers: int | None) -> Any:
        shuffle = not isinstance(given.dataset, torchs.IterableDataset)
        count = {} if workers is None else {"num_workers": workers}
        return import_module("stoker.torch").DataLoader(given.dataset, batch_size, shuffle, **options, **count)

    return make, ["workers"], given.batch_size, f"{name}, on stoker.torch.DataLoader"


def _call(module: str, function: str) -> Any:
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if module.endswith(".py") else os.getcwd())
    try:
        names = runpy.run_path(module) if module.endswith(".py") else vars(import_module(module))
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise UsageError(f"Cannot load {module}: {error}. Give a path to data, or module:callable.") from error
    if not callable(names.get(function)):
        raise UsageError(f"{module} has no function {function}. Name one that takes no arguments and returns the data.")
    return names[function]()


def _usual_pipeline(data: Dataset, size: int) -> tuple[Dataset, str]:
    """Return the data with a typical training augmentation, and a description of that."""
    from stoker import vision

    image = data[0][IMAGE]
    shape = image.shape[:2] if image.dtype == "uint8" else image.shape[1:]
    is_small = max(shape) <= _SMALL_SIDE and all(data[n][IMAGE].shape == image.shape for n in (len(data) // 2, -1))
    crop = vision.RandomCrop(shape, padding=4) if is_small else vision.RandomResizedCrop(size)
    steps = f"{type(crop).__name__}({shape[0] if is_small else size}), a flip and Normalize"
    return data.shuffle().map(crop, vision.RandomHorizontalFlip(), vision.Normalize(0.5, 0.25)), steps


def _ours(data: Dataset) -> Make:
    """Return a function that makes a `Loader` of this dataset with any batch size and workers."""
    own = data._recipe.around_batch()[1]

    def make(batch_size: int, kind: str, workers: int | None) -> Loader:
        steps = (replace(s, size=batch_size) if isinstance(s, Batch) and s is own else s for s in data._recipe.steps)
        batched = Dataset(Recipe(data._recipe.source, tuple(steps))) if own else data.batch(batch_size)
        processes = None if workers is None else kind == "processes"
        return Loader(batched, workers="auto" if workers is None else workers, processes=processes)

    return make


def worker_counts() -> list[int]:
    """Return the default numbers of workers to try, from 0 to twice the cores."""
    cores = available_cores()
    return sorted({0, 1, *(2**power for power in range(cores.bit_length())), cores, 2 * cores})


def sweep(make: Make, kinds: list[str], batch_sizes: list[int], counts: list[int], seconds: float) -> Iterator[Point]:
    """Yield a measurement of each fixed setting, and then of the tuner's, for each batch size."""
    with contextlib.ExitStack() as open_loaders:
        for batch_size in batch_sizes:
            fixed = [(kind, count) for kind in kinds for count in counts if count or kind == kinds[0]]
            for kind, count in [*fixed, ("auto", None)]:
                loader = make(batch_size, kind, count)
                point = _measure(loader, Point(batch_size, kind, count), seconds)
                open_loaders.close()  # only now, so that a fork server lives on
                open_loaders.callback(loader._engine.close)
                yield point


def _measure(loader: Any, point: Point, seconds: float) -> Point:
    """Let the loader settle, and then measure its throughput and its stages for about `seconds`."""
    batches = _endless(loader)
    with contextlib.closing(batches):
        next(batches)
        engine: Engine = loader._engine
        began = changed = time.perf_counter()
        said = engine.tuner.decisions[-1:]
        calm = _CALM_S if point.workers is None else min(0.2, seconds)
        while (now := time.perf_counter()) - changed < calm and now - began < _LONGEST_TUNING_S:
            next(batches)
            if engine.tuner.decisions[-1:] != said or engine.monitor.setting != engine.tuner.setting:
                said, changed = engine.tuner.decisions[-1:], now
        before, began, steps = engine.report(), time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds or steps < 3 or steps % _round_length(engine):
            next(batches)
            steps += 1
        after = engine.report()
    earlier = {stage.name: stage for stage in before.stages}
    for stage in after.stages:
        if then := earlier.get(stage.name):
            stage.wall_s, stage.cpu_s = stage.wall_s - then.wall_s, stage.cpu_s - then.cpu_s
    samples, setting = after.samples - before.samples, str(engine.monitor.setting)
    return replace(point, rate=samples / elapsed, samples=samples, setting=setting, stages=after.stages)


def _round_length(engine: Engine) -> int:
    """Return how many batches arrive together, so that a measurement ends on a whole round of worker processes."""
    setting = engine.monitor.setting
    return max(1, setting.count) if setting.kind == "processes" else 1


def _endless(loader: Any) -> Any:
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise UsageError("The data gives no batches. Check it, and drop_last against the batch size.")
