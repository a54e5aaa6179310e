"""Puts Stoker's DataLoader in place of torch's, with a number of workers.

They are not made persistent, since those would miss what a script changes in its dataset after the trials' steps.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence

_WORKERS_OPTIONS = "prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout"


class _Loader(Lever):
    changes_draws = works_ahead = True
    setup_s = 60.0  # its kernels may have to be compiled

    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        if not (loaders := [each for each in evidence.loaders if each.is_torch]):
            return
        slowest = max(loaders, key=lambda each: each.wait_s + each.work_cpu_s)
        waiting = evidence.share("input", "first_batch", "worker_start")
        crowding = 0.0 if evidence.on_gpu else evidence.share_of(slowest.work_cpu_s) / evidence.cores
        if (share := max(waiting, crowding)) < 0.05:
            raise Skip(f"loading takes {share:.1%} of the loop")

        def using(workers: int) -> dict[str, Any]:
            return {"dataset": slowest.site["dataset"], "workers": workers}

        # Our loader's batches do not depend on its workers, unless the dataset keeps state in them.
        yield Proposal(using(slowest.workers), share)
        if waiting < 0.15:
            return
        best = slowest.best_workers()
        if slowest.workers and slowest.own_s < 0.5 * slowest.wait_s / slowest.workers:  # handing over costs more
            yield Proposal(using(0), share, repeats_losses=True)
        elif best.number != slowest.workers:
            yield Proposal(using(best.number), share, repeats_losses=True)
        left, competes = max(1, evidence.cores - best.number), slowest.work_cpu_s > slowest.blocked_s
        if competes and best.number and not evidence.on_gpu and evidence.threads > left:
            yield Proposal(using(best.number), share, along_with={"threads": left})

    def describe(self, value: Any) -> str:
        count = value["workers"]
        return f"Stoker's loader, {count or 'no'} worker{'s' * (count != 1)}"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        loader = next(each for each in evidence.loaders if each.site.get("dataset") == value["dataset"])
        text = f"Use `from stoker.torch import DataLoader`, with `{loader.argument('num_workers')}={value['workers']}`."
        return [Edit(text, next(iter(loader.made_at()), None))]

    def environment(self, value: Any) -> dict[str, str]:
        return {"STOKER_SWAP_LOADER": "1"}

    def apply(self, value: Any, patches: Patches) -> None:
        patches.when_imported("stoker.torch.loader", functools.partial(_set_workers, patches, value))


def _set_workers(patches: Patches, value: dict[str, Any], module: Any) -> None:
    """Give the number to the loaders of the measured kind of dataset. An iterable one's samples depend on it."""
    initialise, iterable = module.DataLoader.__init__, sys.modules["torch.utils.data"].IterableDataset

    @functools.wraps(initialise)
    def with_workers(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(initialise).bind(*args, **kwargs)
        dataset = call.arguments["dataset"]
        if type(dataset).__name__ == value["dataset"] and not isinstance(dataset, iterable):
            call.arguments["num_workers"] = value["workers"]
            for name in () if value["workers"] else _WORKERS_OPTIONS:
                call.arguments.pop(name, None)
        initialise(*call.args, **call.kwargs)

    patches.replace(module.DataLoader, "__init__", with_workers)


LEVER = _Loader()
