"""`Loader`: how a `Dataset` is fed to a training loop."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, Self

from stoker.data.cluster.factory import Ray
from stoker.data.dataset import Dataset, count_steps
from stoker.data.engine import Engine, LoaderRun
from stoker.data.exec.executor import BatchResult
from stoker.data.exec.runtime import Cancelled
from stoker.data.output.memory import aligned_buffer
from stoker.data.pipeline import pipeline_of
from stoker.data.plan.describing import describe_sequences
from stoker.data.plan.epochs import epoch_tasks, sources_with_set_epoch, tasks_are_arithmetic, waits_for_each_epoch
from stoker.data.plan.lanes import MOST_LANES, ORDER_TEXT, LanePlan, describe_sharing
from stoker.data.plan.order import length_of
from stoker.data.plan.ranks import describe_launch, launch_for, shard_for
from stoker.data.plan.read_ahead import describe_fetches
from stoker.data.plan.state import Position, describe_order, from_state, require_same_order, to_state
from stoker.data.plan.stream_plan import Plan, StreamPlan, plan_for, streamed
from stoker.data.run.batching import Work
from stoker.data.run.skipping import AllSkipped, Skipped
from stoker.data.sequences.token_cache import token_caches
from stoker.data.spec.arguments import one_of, whole_number
from stoker.data.spec.steps import ENDLESS
from stoker.data.tune.explain import explain
from stoker.data.workers import ExecutorFactory, policy_for
from stoker.errors import UsageError, warn
from stoker.host.launcher import Launch
from stoker.kernels.keys import derive_key
from stoker.record.types import LoaderTimes

if TYPE_CHECKING:
    from stoker.data.output.tensors import Tensors


class Loader:
    """Feeds a `Dataset` from worker threads or processes. Each `for` loop over it is the next epoch.

    What it yields depends only on the data, `seed`, the epoch and the rank, whatever the `workers`, unless a function
    of yours keeps state between samples.

    Args:
        workers: How many, 0 for none, or "auto" to have their kind and number tuned as the loop runs. With
            `stoker.Ray()`, they run on a Ray cluster.
        processes: True for worker processes, False for threads. Left out, a given number means threads.
        rank, world_size: Which share of each global batch to yield. They default to the launcher's, which is
            asked as each loop begins.
        output: "numpy", or "torch" for tensors that share the arrays' memory.
        device: Where to put the tensors; it implies `output="torch"`.
        on_error: "raise", or "skip" to log a bad sample and leave it out of its batch.
        pad: Whether to repeat a few samples so that all ranks take the same number of steps. Pass False
            for evaluation, where each sample must count exactly once.
        share_shards: For a stream, have each rank read and filter only its own part, instead of following all of
            it. The order is then another. A number deals it out in so many lanes, and so in the same order on any
            world size; True makes a lane for each rank.
    """

    def __init__(
        self,
        data: Dataset,
        *,
        seed: int = 0,
        workers: int | Literal["auto"] | Ray | ExecutorFactory = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        output: Literal["numpy", "torch"] = "numpy",
        device: Any = None,
        on_error: Literal["raise", "skip"] = "raise",
        pad: bool = True,
        processes: bool | None = None,
        share_shards: bool | int = False,
    ) -> None:
        if not isinstance(data, Dataset):
            raise UsageError(
                f"Loader takes a stoker.Dataset, not a {type(data).__name__}. "
                "Make one with stoker.open(path) or stoker.source(samples)."
            )
        self._recipe = streamed(data._recipe, in_lanes=bool(share_shards))
        if not isinstance(share_shards, bool) and whole_number("share_shards", share_shards, 1) > MOST_LANES:
            raise UsageError(f"share_shards takes True, or up to {MOST_LANES:,} lanes, not {share_shards:,}.")
        self._lanes = self._recipe.is_stream and share_shards
        self._given, self._pad, self._device = (rank, world_size), bool(pad), device
        skip = one_of("on_error", on_error, ["raise", "skip"]) == "skip"
        self._gives_tensors = one_of("output", output, ["numpy", "torch"]) == "torch" or device is not None
        self._policy = policy_for(workers, processes, self._recipe.has_guarded_code, skip)
        self._set_up(launch_for(rank, world_size))
        self._warned_of = ""
        self._position = Position(whole_number("seed", seed))
        self._loaded: Position | None = None  # by `load_state_dict`, until a loop asks for its first batch
        self._is_delivering = False  # whether the latest loop has asked for one
        self._begun = False  # whether a loop has begun the epoch of `_position` and not reached its end
        self._loops = 0  # counts loops, so that a superseded one can tell
        self._stores: list[Any] = []  # of its caches, as the last epoch began
        self._running: LoaderRun | None = None
        self._sent: tuple[BatchResult[Any], Any] | None = None  # the next batch, on its way to the device
        self._assigned: deque[list[Work]] = deque()  # for each task that is yet to be delivered
        self._delivered: list[Work] = []

    def _set_up(self, launch: Launch) -> None:
        """Make everything that depends on the rank: its plan, its device and its share of the machine."""
        self._plan = self._plan_for(launch)
        self._launch = launch
        self.sampler, self.batch_sampler = _EpochSetter(self), None  # where Lightning looks for `set_epoch`
        self._order = self._order_for(launch)
        self._tensors: Tensors | None = None
        if self._gives_tensors:
            from stoker.data.output.tensors import tensors_for

            self._tensors = tensors_for(self._device)
        self._policy = self._policy.for_ranks(launch.world_size)
        self._engine = Engine(self._order, self._policy, self._tensors.allocate if self._tensors else aligned_buffer)
        self._skipped = Skipped(launch.world_size)

    def _plan_for(self, launch: Launch) -> Plan:
        shard = shard_for(self._recipe, launch, self._pad)
        if self._lanes:
            return LanePlan(self._recipe, shard, launch.world_size if self._lanes is True else int(self._lanes))
        return plan_for(self._recipe, shard, fuse=True)

    def _order_for(self, launch: Launch) -> str:
        return describe_order(self._recipe, launch.world_size) + ORDER_TEXT * bool(self._lanes)

    def _present_order(self) -> str:
        """Describe the order for the world size that the launcher gives at this moment."""
        return self._order_for(launch_for(*self._given))

    def _update_rank(self) -> None:
        """Set up again if the rank has changed since the loader was made, as it does in Lightning's `fit`."""
        launch = launch_for(*self._given)
        if launch[:2] != self._launch[:2]:
            self._stop_run()
            self._engine.workers.close()
            self._set_up(launch)
        self._launch = launch

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the position without the workers. A copy starts its own."""
        remade = dict.fromkeys(["_plan", "_tensors", "_engine", "_running", "_sent", "sampler"])
        return vars(self) | remade | {"_assigned": deque(), "_delivered": [], "_stores": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_up(self._launch)

    def __len__(self) -> int:
        """Return this rank's number of steps in a whole epoch."""
        launch = launch_for(*self._given)
        plan = self._plan if launch[:2] == self._launch[:2] else self._plan_for(launch)
        return count_steps(plan, derive_key(self._position.seed, self._position.epoch))

    def __bool__(self) -> bool:
        return isinstance(self._plan, StreamPlan) or self._plan.step_count(0) > 0

    def __iter__(self) -> Iterator[Any]:
        if not self._begun and self._position.cursor is not None:  # it was loaded, perhaps for other ranks
            require_same_order(self._order, self._present_order())
        self._update_rank()
        if self._launch.doubt not in ("", self._warned_of):
            self._warned_of = self._launch.doubt
            warn(f"{describe_launch(self._launch)} Pass rank= and world_size= to the Loader, or mend the variables.")
        if self._begun:
            self._position = self._position.next_epoch()
        if self._begun or (self._running and self._running.runtime.is_forked):
            self._stop_run()
        self._begun, self._is_delivering = True, False
        self._loops += 1
        return self._epoch(self._loops)

    def _epoch(self, loop: int) -> Iterator[Any]:
        """Yield the rest of the epoch's batches, for as long as this loop is the latest."""
        finished, is_exiting = False, sys.is_finalizing
        try:
            self._require_current(loop)
            self._loaded, self._is_delivering = None, True
            self._renew_sources()
            running = self._running = self._running or self._start()
            running.begin_epoch()
            while (result := running.get()) is not None:
                self._delivered = self._assigned.popleft()
                if result.failures:
                    self._skipped.add(result.failures, self._position.epoch, self._distinct_samples())
                if not result.samples:
                    continue
                ready = [self._on_device(result, running)]
                self._position.cursor = result.cursor
                del result
                yield ready.pop()  # this frame keeps no reference, so the user's is the last
                self._require_current(loop)
            finished = True
        except GeneratorExit:  # at exit, this may come when the module's globals are gone, `Cancelled` among them
            raise
        except Cancelled:
            raise UsageError("The loader was closed while this loop was waiting for a batch.") from None
        finally:
            if loop == self._loops and not is_exiting():
                if finished:
                    self._position, self._begun = self._position.next_epoch(), False
                if not (finished and self._runs_across_epochs()):
                    self._stop_run()

    def _renew_sources(self) -> None:
        """Begin the epoch for caches and sources. Worker processes whose copies are out of date are ended."""
        for source in sources_with_set_epoch(self._recipe, cached=True):
            source.set_epoch(0)  # so that the cache holds the same whenever it is filled
        stores, self._stores = self._stores, self._recipe.renew_caches()
        self._stores += [cache.renew(reach) for cache, reach in token_caches(self._recipe).items()]
        for source in (with_set_epoch := sources_with_set_epoch(self._recipe)):
            source.set_epoch(self._position.epoch)
        workers = self._engine.workers
        if workers.processes() and (with_set_epoch or stores != self._stores or workers.are_outdated()):
            self._drop_prefetched()
            workers.close_processes()

    def _set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next batch, unless a loop is in the middle of one. A loaded position in it stands."""
        loaded = self._loaded
        position = replace(loaded) if loaded and loaded.epoch == epoch else Position(self._position.seed, epoch)
        if position != self._position and not (self._begun and self._is_delivering):
            self._drop_prefetched()
            self._position = position

    def _require_current(self, loop: int) -> None:
        if loop != self._loops:
            raise UsageError(
                "This iterator's epoch is over: the loader was closed, given a state or iterated again. "
                "For two loops at once, make two loaders."
            )

    def _start(self) -> LoaderRun:
        self._assigned = deque()
        epochs = ENDLESS if self._runs_across_epochs() else 1
        start, on_cluster = replace(self._position), self._policy.is_on_cluster
        tasks = partial(epoch_tasks, self._plan, self._recipe, start, epochs, self._assigned, on_cluster)
        convert = self._tensors.convert if self._tensors else None
        quick = self._policy.factory is None and tasks_are_arithmetic(self._plan, self._recipe)
        return LoaderRun(self._engine, tasks, pipeline_of(self._plan, self._recipe), convert, quick=quick)

    def _runs_across_epochs(self) -> bool:
        return self._policy.factory is None and not waits_for_each_epoch(self._recipe)

    def _on_device(self, result: BatchResult[Any], running: LoaderRun) -> Any:
        """Return the result's batch on the device, and begin to copy the next one if it is ready."""
        tensors = self._tensors
        if tensors is None:
            return result.value
        early, self._sent = self._sent, None
        batch = tensors.receive(early[1] if early and early[0] is result else tensors.send(result.value))
        if tensors.overlaps and (following := running.peek()) is not None:
            self._sent = following, tensors.send(following.value)
        return batch

    def _distinct_samples(self) -> int:
        """Estimate how many samples all ranks see, of which only a small share may be skipped."""
        if self._recipe.has_iterable:
            seen = self._engine.times.samples // (self._position.epoch + 1) + len(self._skipped.problems)
            return seen * self._launch.world_size
        samples = self._recipe.around_batch()[0]
        return min(self._recipe.source_size, samples.source_size if samples.is_stream else length_of(samples))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered, as plain JSON values. It is the same on every rank."""
        # A cursor belongs to the ranks that reached it.
        return to_state(self._position, self._present_order() if self._position.cursor is None else self._order)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop finish the saved epoch, with the saved seed.

        The workers, batch size and world size may differ from those at the time of saving.
        """
        position = from_state(state, self._present_order(), self._plan)
        self._stop_run()
        self._update_rank()
        self._position, self._begun, self._loaded = position, False, replace(position)

    def explain(self) -> str:
        """Return a report of how long the loop waited, what each stage cost, what the tuner chose, and the rank."""
        launch = self._launch if self._engine.times.batches else launch_for(*self._given)
        caches = (each.describe() for each in self._recipe.caches())
        fetches = describe_fetches(self._plan, self._recipe)
        fetches += describe_sharing(self._plan, self._recipe, launch.world_size)
        sequences = describe_sequences(self._recipe, derive_key(self._position.seed, self._position.epoch))
        notes = [describe_launch(launch), *self._policy.describe(), *fetches, *caches, *sequences]
        return explain(times_of(self), notes)

    def close(self) -> None:
        """Stop the workers and free what was prefetched. A later loop starts them again."""
        self._stop_run()
        self._engine.close()

    def _stop_run(self) -> None:
        self._loops += 1
        self._drop_prefetched()

    def _drop_prefetched(self) -> None:
        running, self._running, self._sent = self._running, None, None
        self._assigned, self._delivered = deque(), []
        if running is not None:
            running.stop()
            if self._tensors is not None and not running.runtime.is_forked:
                self._tensors.drain()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _EpochSetter:
    """Lets Lightning say which epoch it is in. It does not restore a loader's state from the end of an epoch."""

    def __init__(self, loader: Loader) -> None:
        self._loader = weakref.ref(loader)

    def set_epoch(self, epoch: int) -> None:
        if (loader := self._loader()) is not None:
            loader._set_epoch(whole_number("The epoch", epoch, 0))


def times_of(loader: Loader) -> LoaderTimes:
    """Return the loader's statistics so far, with the samples that it has skipped."""
    return replace(loader._engine.report(), skipped=dict(loader._skipped.problems))


def repeats_samples(loader: Loader) -> bool:
    """Whether the loader may pad the last batch with repeated samples, so that every rank has a share."""
    return loader._pad and launch_for(*loader._given).world_size > 1


def without_limit_on_skipping(loader: Loader) -> dict[str, str]:
    """Let the loader skip any number of bad samples, and log none.

    Returns a dict that gains the problem of each, by its name, as they are met.
    """
    loader._update_rank()
    loader._skipped = AllSkipped(1)
    return loader._skipped.problems


def names_in_last_batch(loader: Loader) -> Callable[[], list[str]]:
    """Return a function that names the last batch's samples, in order. Naming costs time, and is seldom needed."""
    works = loader._delivered

    def names() -> list[str]:
        placed = (zip(work.slots.tolist(), map(work.source.name, work.indices.tolist()), strict=True) for work in works)
        return [name for _, name in sorted(chain(*placed)) if name not in loader._skipped.problems]

    return names
