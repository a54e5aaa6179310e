"""Sets the number of PyTorch's threads."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence


class _Threads(Lever):
    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        if not evidence.is_torch or evidence.threads == evidence.cores == 1:
            return
        track, threads, cores = evidence.track, evidence.threads, evidence.cores
        parallel = 0.0 if evidence.on_gpu else evidence.share_of(track.traces.parallel_s)
        queued = evidence.share_of(track.used_in_loop("queued_s"))
        runs_threads = track.used_in_loop("cpu_s") > 1.2 * track.used_in_loop("main_cpu_s")
        counts = [cores] * (threads > cores or (threads < cores and parallel > 0.3))
        if threads > 1 and runs_threads and (parallel < 0.3 or queued > 0.1):
            counts.append(1)
        if threads > 4 and not evidence.on_gpu:  # one for each physical core, or room for the loader's workers
            counts.append(min(threads, cores) // 2 or 1)
        if not counts:
            raise Skip(f"{threads} {'suits' if threads == 1 else 'suit'} the operators and the cores")
        for count in dict.fromkeys(counts):
            yield Proposal(count, max(queued, parallel if count > threads else 0.1))

    def describe(self, value: Any) -> str:
        return f"{value} thread{'s' * (value != 1)}"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        own = evidence.line(r"set_num_threads\(")
        return [Edit(f"Call `torch.set_num_threads({value})`{' here instead' if own else ' at the start'}.", own)]

    def apply(self, value: Any, patches: Patches) -> None:
        def install(torch: Any) -> None:
            set_threads = torch.set_num_threads

            def overrule_script(count: int) -> None:
                # A loader gives each of its workers one thread.
                caller = str(sys._getframe(1).f_globals.get("__name__"))
                set_threads(count if caller.startswith(("torch.", "stoker.")) or _in_worker(torch) else value)

            set_threads(value)
            patches.replace(torch, "set_num_threads", overrule_script)

        patches.when_imported("torch", install)


def _in_worker(torch: Any) -> bool:
    return torch.utils.data.get_worker_info() is not None


LEVER = _Threads()
