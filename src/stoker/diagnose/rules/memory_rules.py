"""Rules for memory that grows, and for memory that is handed back to the system only to be asked for again."""

from collections.abc import Iterator

from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import MACHINE, MEMORY, Location, Note, seconds
from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.steady import SteadyLoop
from stoker.diagnose.timing.traces import Operation
from stoker.record.uses import Use

_PAGE_BYTES = 4096
_KERNEL_SHARE, _NOTABLE_SHARE = 0.15, 0.08  # of the CPU's time, and of the run
_LONGEST_FAULT_S = 20e-6  # where the kernel takes longer for each, its time goes on something else
_LEAST_EXPLAINED = 0.2  # of the faults, by the forward pass's large tensors. Their gradients add more.
_ALLOCATOR = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000"


def _kept(track: Track) -> list[Operation]:
    """Return the traced operations whose results outlived the next step unread, largest first."""
    kept = [each for each in track.traces.operations if each.use in (Use.KEPT, Use.STORED) and not each.row["weights"]]
    lasting = [each for each in kept if each.frames and (each.use == Use.KEPT or each.row["builds_graph"])]
    return sorted(lasting, key=lambda each: -each.row["bytes"])


def growth_lines(track: Track) -> list[Location]:
    """Return the lines that make memory grow: where a container gets longer, or else where what stays is made."""
    if not SteadyLoop(track).memory_grows:
        return []
    sites = sorted(track.process.sites("growth"), key=lambda site: -site["bytes_per_step"])
    keeping = [line for site in sites for line in track.users_lines(site["stack"])[:2]]
    return list(dict.fromkeys([*keeping, *(each.lines[0] for each in _kept(track)[:2])]))[:3]


def _kernel_s(track: Track) -> tuple[float, float]:
    """Return the loop's page faults, and the share of its time that the kernel took for them."""
    faults, system_s = track.used_untraced("minor_faults"), track.used_untraced("system_s")
    share = min(system_s, faults * _LONGEST_FAULT_S) / max(track.used_in_loop("cpu_s"), 1e-9)
    return faults, share * (
        track.timeline.loop_s - track.timeline.total("input", "first_batch", "communication", "profiler")
    )


def _growth(loop: SteadyLoop) -> str:
    sites = loop.track.process.sites("growth")
    each = loop.growth_bytes_per_step or max((site["bytes_per_step"] for site in sites), default=0)
    text = f"Memory grew steadily, by {each / 1e6:,.2f} MB a step."
    if (memory := loop.track.run.machine.get("memory")) and loop.growth_bytes and loop.steps_per_s:
        text += f" At that rate the machine is full in {seconds(memory / each / loop.steps_per_s)}."
    return text


def kept_graphs(track: Track) -> Iterator[Claim]:
    """Find memory that grows because results are kept with their autograd graphs."""
    loop, sites = SteadyLoop(track), track.process.sites("growth")
    holds_graph = (
        any(site["holds_graph"] for site in sites) if sites else any(each.row["builds_graph"] for each in _kept(track))
    )
    if loop.memory_grows and holds_graph:
        faults, kernel_s = _kernel_s(track)
        spent = kernel_s * min(1.0, loop.growth_bytes_per_step * track.steps / _PAGE_BYTES / max(faults, 1))
        yield Claim(
            "memory-growth",
            MEMORY,
            "Memory grows with every step: a result is kept, and holds its autograd graph.",
            "Keep its value alone, with .detach(), .item() or .tolist().",
            spent,
            [_growth(loop), f"The kernel took about {seconds(spent)} to provide it."],
            growth_lines(track),
            took_s=spent,
        )


def page_faults(track: Track) -> Iterator[Claim]:
    """Find time in the kernel for large tensors that the allocator maps anew in every step."""
    faults, kernel_s = _kernel_s(track)
    cpu_s, system_s = track.used_in_loop("cpu_s"), track.used_untraced("system_s")
    # Memory that stays must be mapped whatever the allocator does.
    grown = max(0.0, track.used_in_loop("rss")) / _PAGE_BYTES
    made = [each for each in track.traces.operations if each.frames and each.row["bytes"] >= 1e6 * each.row["calls"]]
    explained = track.steps * sum(each.row["bytes"] for each in made) / _PAGE_BYTES > _LEAST_EXPLAINED * faults
    if system_s < _KERNEL_SHARE * cpu_s or grown > faults / 2 or not explained:
        return
    if track.model.get("device", "cpu") != "cpu" or any(kept_graphs(track)):  # what is never freed cannot be reused
        return
    largest = sorted(made, key=lambda each: -each.row["bytes"])
    said = [
        f"The kernel took {system_s / cpu_s:.0%} of the CPU's time, with {faults / track.steps:,.0f} faults a step."
    ]
    said += [f"The largest are {each.row['bytes'] / 1e6:,.0f} MB from {each.name}." for each in largest[:1]]
    yield Claim(
        "page-faults",
        MACHINE,
        "Large tensors are given back to the system and mapped anew in every step, page by page.",
        f"Run with {_ALLOCATOR}, so that the allocator keeps freed memory. The peak may rise.",
        0.9 * kernel_s * (1 - grown / max(faults, 1)),
        said,
        [each.lines[0] for each in largest],
        took_s=kernel_s,
        least_s=_NOTABLE_SHARE * track.reference_s,
    )


def memory_notes(run: ProfiledRun) -> Iterator[Note]:
    """Yield a note on memory that grows, whatever holds it."""
    loop = SteadyLoop(run.lead)
    if run.lead.steps and loop.memory_grows:
        lines = growth_lines(run.lead)
        yield Note("memory-growth", _growth(loop) + " The line that keeps it was not found." * (not lines), lines)
