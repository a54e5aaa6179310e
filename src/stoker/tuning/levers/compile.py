"""Compiles the outermost modules with `torch.compile`, in place, so that checkpoints keep their keys."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stoker.probe.patching import Patches
from stoker.tuning.lever import Edit, Lever, Proposal, Skip

if TYPE_CHECKING:
    from stoker.tuning.evidence import Evidence

_SHORTEST_RUN_S = 60  # of a loop that could repay compiling


class _Compile(Lever):
    changes_draws = True  # dropout's
    rounding = 2e-3
    setup_s = 300.0
    if_it_crashes = "On the CPU it needs a C++ compiler."

    def propose(self, evidence: "Evidence") -> Iterator[Proposal]:
        if not evidence.is_torch or evidence.track.process.sites("compile"):
            return
        if evidence.total_steps and evidence.total_steps * evidence.step_s < _SHORTEST_RUN_S:
            raise Skip(f"about {evidence.total_steps:,} steps cannot repay compiling")
        if not evidence.on_gpu and (share := evidence.share("forward", "backward")) < 0.3:
            raise Skip(f"the passes take {share:.0%} of the loop")
        yield Proposal(evidence.model_names, 0.0)  # last, since it takes the longest to try

    def describe(self, value: Any) -> str:
        return "torch.compile"

    def edits(self, value: Any, evidence: "Evidence") -> list[Edit]:
        return [Edit(f"Call `.compile()` on the outermost {' and '.join(value)}.", evidence.optimizer_line)]

    def apply(self, value: Any, patches: Patches) -> None:
        patches.when_imported("torch", lambda torch: _compile_after_first_update(torch, value, patches))


def _compile_after_first_update(torch: Any, names: list[str], patches: Patches) -> None:
    """Watch which modules the script calls, until it has made one update and calls one of them again."""
    watching, call = Patches(patches.fail), torch.nn.Module.__call__
    called: dict[int, Any] = {}
    depth = updates = 0
    is_watching = True

    def watch(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth, is_watching
        if not is_watching:  # another lever has wrapped this since, so it could not be taken out
            return call(module, *args, **kwargs)
        if not depth and updates and id(module) in called:
            is_watching = False
            watching.undo()
            for each in called.values():
                each.compile()
            called.clear()
        elif not depth and type(module).__name__ in names and torch.is_grad_enabled():
            called[id(module)] = module
        depth += 1
        try:
            return call(module, *args, **kwargs)
        finally:
            depth -= 1

    def count_update(*_: Any) -> None:
        nonlocal updates
        updates += 1

    watching.replace(torch.nn.Module, "__call__", watch)
    watching.on_undo(sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count_update).remove)


LEVER = _Compile()
