"""`Dataset`: what the samples are. It is immutable; every method returns a new one."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from stoker.data import packing, subsets
from stoker.data.cache.sample_cache import cached
from stoker.data.exec.dispatch import Dispatcher
from stoker.data.exec.inline import run_task
from stoker.data.exec.rng import GlobalRng
from stoker.data.exec.runtime import Runtime
from stoker.data.plan.ranks import RankShare
from stoker.data.plan.shuffle_check import check_blocks
from stoker.data.plan.stream_plan import Plan, StreamPlan, plan_for, streamed
from stoker.data.sequences.token_cache import token_caches
from stoker.data.spec.arguments import one_of, whole_number
from stoker.data.spec.index_steps import Repeat, Shuffle, Take
from stoker.data.spec.kinds import object_fields, parses_objects
from stoker.data.spec.packing import IDS, Packing
from stoker.data.spec.recipe import Batch, Filter, Map, Operator, Packed, Placed, Recipe, is_idle, parses
from stoker.data.spec.sources import RecordStream, wrap
from stoker.data.spec.steps import ENDLESS, Step, StreamStep
from stoker.errors import PositionError, StreamError, UsageError
from stoker.kernels.keys import derive_key

_PLAIN_KEY = derive_key(0, 0)  # seed 0, epoch 0
_LONG = "split", "cut", "drop"


class Dataset:
    """A source of samples and the steps that follow. Made by `stoker.open`, `source`, `concat` and `mix`.

    Iterating or indexing evaluates it plainly: on this thread, one step after another, with seed 0. For
    training, hand it to a `Loader`, which gives the same values faster.
    """

    def __init__(self, recipe: Recipe) -> None:
        if not isinstance(recipe, Recipe):
            raise UsageError("Make a Dataset with stoker.open(path) or stoker.source(samples).")
        self._recipe = recipe

    def _then(self, step: Step) -> "Dataset":
        return Dataset(self._recipe.then(step))

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, or None if the data has none."""
        classes = self._recipe.source.classes
        return None if classes is None else list(classes)

    def shuffle(self, *, block: int = 1, buffer: int = 10_000) -> "Dataset":
        """Shuffle all samples anew in every epoch, in constant memory. After `batch`, shuffle the batches.

        Args:
            block: Keeps runs of this many neighbours together, shuffled among themselves, so that reads stay large.
            buffer: How many samples are mixed at a time where there are no indices to shuffle, as in an iterable.
        """
        step = Shuffle(whole_number("block", block, 1), whole_number("buffer", buffer, 1))
        check_blocks(self._recipe, step.block)
        beneath = packing.shuffled_beneath(self._recipe, lambda each: Dataset(each).shuffle(block=block)._recipe)
        if beneath is not None:
            return Dataset(beneath)
        steps = self._recipe.steps
        at = len(steps)
        for number in reversed(range(len(steps))):  # an endless sequence is shuffled one pass at a time
            if isinstance(steps[number], Take | StreamStep):
                break
            if steps[number] == Repeat(ENDLESS):
                if any(isinstance(later, Batch) for later in steps[number:]):
                    raise UsageError("Endless batches cannot be shuffled. Call shuffle before repeat().")
                at = number
        return Dataset(Recipe(self._recipe.source, (*steps[:at], step, *steps[at:])))

    def sample(self, weights: Sequence[float] | Any | Literal["balanced"]) -> "Dataset":
        """Draw as many samples as the dataset has, with replacement, anew in every epoch.

        Args:
            weights: One for each sample, in the order before any shuffle, or "balanced" to make every class
                equally likely.
        """
        return Dataset(subsets.weighted(self._recipe, weights))

    def map(self, *steps: Callable[..., Any] | Operator, threadsafe: bool = False) -> "Dataset":
        """Apply each step in turn to every sample; after `batch`, to every batch.

        Args:
            *steps: Functions, or operators such as those of `stoker.vision`. A function with a parameter named `rng`
                is given a NumPy generator that depends only on the seed, the epoch and the position.
            threadsafe: Whether calls of the functions may overlap. Otherwise they run one call at a time.
        """
        for step in steps:
            if isinstance(step, Operator):
                step._check_ready()
                if step._needs_batches and not self._recipe.has(Batch):
                    raise UsageError(f"{type(step).__name__} mixes the samples of a batch. Put it after batch(n).")
            elif isinstance(step, type) and issubclass(step, Operator):
                raise UsageError(f"map needs an operator, not its class. Write {step.__name__}(...).")
            elif not callable(step):
                raise UsageError(f"map takes functions and operators, one in each argument, not {step!r}.")
        recipe = self._recipe
        for step in steps:
            earlier = (each.function for each in reversed(recipe.steps) if isinstance(each, Map) and not is_idle(each))
            before = next(earlier, None)
            follows_last = isinstance(step, Operator) and not step._is_idle and isinstance(before, Operator)
            if follows_last and (problem := getattr(before, "_must_be_last", "")):
                raise UsageError(problem)
            placed: Any = step._after(recipe) if isinstance(step, Placed) else step
            recipe = recipe.then(Map(placed, threadsafe, recipe.next_salt(), recipe.next_place()))
        return Dataset(recipe)

    def filter(self, keep: Callable[..., Any], /, *, threadsafe: bool = False) -> "Dataset":
        """Keep the samples for which `keep` is true. The result is a stream: it has no length and no indexing.

        Args:
            keep: Is given a sample and, if it has such a parameter, an `rng`, as in `map`.
            threadsafe: Whether its calls may overlap.
        """
        if not callable(keep):
            raise UsageError(f"filter takes a function that returns true or false, not {keep!r}.")
        return self._then(Filter(keep, threadsafe, self._recipe.next_salt(), self._recipe.next_place()))

    def cache(self, folder: str | os.PathLike[str] | None = None, *, max_bytes: int | None = None) -> "Dataset":
        """Keep each sample as it is here, decoded, so that later epochs skip the steps so far.

        No step so far may be random.

        Args:
            folder: Where to keep the samples, so that other ranks and later runs find them. By default, in memory.
            max_bytes: The most to keep. What does not fit is made again each time.
        """
        if folder is not None and not isinstance(folder, str | os.PathLike):
            raise UsageError(f"cache takes a folder, not {folder!r}. For a limit, write max_bytes=...")
        limit = None if max_bytes is None else whole_number("max_bytes", max_bytes, 0)
        return Dataset(cached(self._recipe, None if folder is None else Path(folder).expanduser().absolute(), limit))

    def batch(
        self,
        n: int,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        *,
        pad: float | Mapping[str, float] | None = None,
    ) -> "Dataset":
        """Gather the samples into batches.

        Boxes and the other fields of objects become a list with an array for each image, unless `pad` is given.

        Args:
            n: The number of samples in a batch, on each rank.
            drop_last: Whether to leave out a last batch that is short.
            collate: Turns a list of samples into a batch. By default, arrays and numbers are stacked.
            pad: The value with which to fill arrays of varying length up to the batch's longest, or a dict with one
                for each field. For parsed records it defaults to 0.
        """
        if collate is not None and not callable(collate):
            raise UsageError(f"collate must be a function that takes a list of samples, not {collate!r}.")
        if pad is not None and collate is not None:
            raise UsageError(f"pad takes the number to fill arrays up with, and no collate beside it, not {pad!r}.")
        pad = None if pad is None else packing.checked_pad(pad)
        if pad is None and any(parses(step) for _, steps in self._recipe.paths() for step in steps):
            pad = None if parses_objects(self._recipe) else 0
        objects = object_fields(self._recipe)
        return self._then(Batch(whole_number("The batch size", n, 1), bool(drop_last), collate, pad, objects))

    def pack(
        self,
        length: int,
        strategy: Literal["concat", "best_fit"] = "concat",
        pad: int | Mapping[str, float] = 0,
        *,
        long: Literal["split", "cut", "drop"] = "split",
    ) -> "Dataset":
        """Pack documents into rows of exactly `length` tokens. After `shuffle`, each epoch packs anew.

        A row has `input_ids`, `position_ids` (from 0 in each piece of a document), `segment_ids` (from 1; 0 is
        padding), and every other field that has a value for each token. No token is dropped unless `long` says so.

        Args:
            length: The tokens in a row.
            strategy: "concat" joins the documents and cuts wherever a row ends, so only the last row is padded.
                "best_fit" splits only a document that is longer than a row.
            pad: The token that fills rows up, or a dict with a value for each field. Otherwise `labels` are filled up
                with -100, and other fields with 0.
            long: Whether to "split" a document that is longer than a row, "cut" its end off, or "drop" it.
        """
        strategy, long = one_of("strategy", strategy, ["concat", "best_fit"]), one_of("long", long, _LONG)
        asked = Packing(whole_number("The length of a row", length, 1), strategy, packing.checked_pad(pad), long, IDS)
        return Dataset(packing.packed(self._recipe, asked))

    def bucket(
        self,
        max_tokens: int,
        pad: float | Mapping[str, float] = 0,
        *,
        field: str | int | None = None,
        long: Literal["split", "cut", "drop"] | None = None,
    ) -> "Dataset":
        """In place of `batch`: gather samples of like length, so that under 5% is padding.

        Batches of `input_ids` get an `attention_mask`. Samples of no length are left out.

        Args:
            max_tokens: The most that a batch may hold on each rank, with its padding. Of images, it counts pixels.
            pad: The value to fill arrays up with, or a dict with one for each field. Beside `input_ids`, `labels` are
                otherwise filled up with -100, and other fields with 0.
            field: Whose length counts. By default `input_ids`, or else the field that varies in size.
            long: Whether to "split", "cut" or "drop" a sample that is longer than `max_tokens`. By default, tokens are
                split with a warning, and other data is an error.
        """
        limit, long = whole_number("max_tokens", max_tokens, 1), one_of("long", long, [None, *_LONG])
        return Dataset(packing.packed(self._recipe, Packing(limit, "bucket", packing.checked_pad(pad), long, field)))

    def repeat(self, n: int | None = None) -> "Dataset":
        """Make `n` passes in one epoch, or passes without end. Each has its own order and random draws."""
        return Dataset(
            packing.repeated(self._recipe, Repeat(ENDLESS if n is None else whole_number("repeat's n", n, 0)))
        )

    def take(self, n: int) -> "Dataset":
        """Keep the first `n` samples, shared among the ranks; after `batch`, the first `n` steps of each rank."""
        return self._then(Take(whole_number("take's n", n, 0)))

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Divide the samples at random into `(rest, held_out)`, the same in every epoch and on every rank.

        Both sides keep the steps so far.

        Args:
            fraction: The share to hold out, between 0 and 1. Where labels are known, each class gives up that share.
            seed: Chooses the partition.
        """
        if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
            raise UsageError(f"split takes the fraction to hold out, between 0 and 1, not {fraction!r}.")
        rest, held_out = packing.split(self._recipe, float(fraction), whole_number("seed", seed))
        return Dataset(rest), Dataset(held_out)

    @cached_property
    def _plain(self) -> Plan:
        return plan_for(self._recipe, RankShare(), fuse=False)

    @cached_property
    def _iterated(self) -> Plan:
        """The plan that a loop follows. Compressed text is then a stream, which starts without an index."""
        recipe = streamed(self._recipe)
        return self._plain if recipe is self._recipe else plan_for(recipe, RankShare(), fuse=False)

    def __len__(self) -> int:
        return count_steps(self._plain, _PLAIN_KEY)

    def __bool__(self) -> bool:
        return isinstance(self._iterated, StreamPlan) or self._iterated.step_count(_PLAIN_KEY) > 0

    def __getitem__(self, index: int) -> Any:
        plan = self._plain
        if isinstance(plan, StreamPlan):
            raise StreamError("A filtered or iterable dataset is a stream and cannot be indexed. Iterate it.")
        if self._iterated is not plan and self._recipe.has(Shuffle):
            raise StreamError(
                "Compressed text is shuffled as a stream, and cannot be indexed. Open it with indexed=True."
            )
        if not hasattr(index, "__index__"):
            raise StreamError(f"A Dataset is indexed by one whole number, not {index!r}. For a run, use take.")
        index = operator.index(index)
        length = plan.step_count(_PLAIN_KEY) if index >= 0 else len(self)
        if not -length <= index < length:
            raise PositionError(f"Index {index} is out of range for a dataset of length {length}.")
        return run_task(plan.step(_PLAIN_KEY, index % length), Runtime(GlobalRng(self._recipe.has_guarded_code))).value

    def __iter__(self) -> Iterator[Any]:
        recipe = streamed(self._recipe)
        if not recipe.steps and isinstance(records := getattr(recipe.source, "items", None), RecordStream):
            yield from records
            return
        self._recipe.renew_caches()
        for cache in token_caches(self._recipe):
            cache.renew(0)
        runtime = Runtime(GlobalRng(self._recipe.has_guarded_code))
        for assignment in self._iterated.assignments(_PLAIN_KEY, None, Dispatcher(runtime)):
            result = run_task(assignment, runtime)
            runtime.rng.end_watching()
            yield result.value

    def __repr__(self) -> str:
        size = "an iterable" if streamed(self._recipe).has_iterable else f"{self._recipe.source_size:,} samples"
        steps = [type(step).__name__.lower() for step in self._recipe.steps]
        if isinstance(packed := self._recipe.source, Packed):
            steps = ["bucket", *steps[1:]] if packed.packing.is_bucket else ["pack", *steps]
        return f"<stoker.Dataset: {', '.join([size, *steps])}>"


def count_steps(plan: Plan, key: int) -> int:
    """Return the number of batches in the epoch with this key. Raises StreamError if it has no length."""
    if isinstance(plan, StreamPlan):
        raise StreamError(
            "A filtered or iterable dataset is a stream and has no length. Count as you iterate, or open compressed "
            "text with indexed=True."
        )
    count = plan.step_count(key)
    if count == ENDLESS:
        raise StreamError("After repeat() a dataset has no end, and so no length. Bound it with take(n).")
    return count


def source(obj: Any, *, threadsafe: bool = False) -> Dataset:
    """Make a `Dataset` of your own data.

    Args:
        obj: A sequence, a dict of equally long arrays, an iterable that can be run again, or a table: a pandas or
            Polars DataFrame, or an Arrow Table or RecordBatch. Each row of a dict or a table is a dict.
        threadsafe: Whether calls of your own `__getitem__` may overlap. Otherwise they run one at a time.
    """
    return obj if isinstance(obj, Dataset) else Dataset(Recipe(wrap(obj, threadsafe)))


def concat(datasets: Iterable[Any]) -> Dataset:
    """Join datasets one after another, each with its own steps. Classes are merged by name."""
    if isinstance(datasets, Dataset):
        raise UsageError("concat takes a list of datasets: concat([first, second]).")
    return Dataset(subsets.joined([source(dataset)._recipe for dataset in datasets]))


def mix(
    datasets: Iterable[Any],
    weights: Iterable[float],
    *,
    by: Literal["samples", "tokens"] = "samples",
    until: Literal["all", "first"] = "all",
) -> Dataset:
    """Draw from datasets in turns, each in its own order and with its own steps. Classes are merged by name.

    Over every prefix, each has had its share to within one sample.

    Args:
        datasets: Shuffle each before, if it is to be shuffled.
        weights: Their proportions, which need not sum to 1.
        by: Whether the weights count "samples", or the "tokens" of `input_ids`.
        until: With "all", an epoch lasts until every dataset has been drawn whole, and those that run out sooner begin
            again. With "first", it ends as soon as one has run out.
    """
    if isinstance(datasets, Dataset | Mapping):
        raise UsageError("mix takes a list of datasets: mix([first, second], [3, 1]).")
    return Dataset(packing.mixed([source(dataset)._recipe for dataset in datasets], weights, by, until))
