"""Where each rank and worker of a run stands, from the last lines that it wrote and its stack dumps."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stoker.record import labels
from stoker.record.types import Process, Record
from stoker.record.writer import DUMP_AFTER_S, DUMP_EVERY_S

RANK, WORKER, OTHER = "rank", "worker", "other"
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+/|^<(?!string>)")


class Call(NamedTuple):
    """One frame of a stack."""

    file: str
    line: int
    function: str
    is_users: bool
    source: str


@dataclass
class ThreadState:
    """A thread's stack, outermost first, and what the system says that it waits for."""

    name: str
    id: int
    frames: list[Call]
    waits_in: str = ""  # one of the kinds in `host.processes`
    target: str = ""  # the pipe or file
    holders: list[str] = field(default_factory=list)  # the other processes that have it open


@dataclass
class ProcessState:
    """One process at one moment. Its times are seconds since the run began, by its own clock."""

    host: str
    pid: int
    role: str
    rank: int
    world_size: int
    owner: int | None  # the pid of the process that a worker works for
    at: float
    moved: float
    steps: int
    step_s: float  # of a usual one
    label: str  # empty if it is not known
    threads: list[ThreadState]  # the training thread first
    entered: dict[str, int]  # collectives, by process group
    collectives: dict[str, Any] | None
    native: bool  # the training thread runs no Python
    state: str  # "alive", "stopped" by a signal, "exited" in good order, or "gone"
    is_lost: bool  # its probe has failed, so it may move unseen
    busy: bool | None = None  # it uses the CPU or moves data; None if that is not known


def states_from(stored: list[dict[str, Any]]) -> list[ProcessState]:
    """Return the states that `dataclasses.asdict` made these of. Keys of a later release are passed over."""
    states = [ProcessState(**_known(ProcessState, each)) for each in stored]
    for state, each in zip(states, stored, strict=True):
        state.threads = [_thread(thread) for thread in each["threads"]]
    return states


def _known(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in kind.__annotations__}


def _thread(stored: dict[str, Any]) -> ThreadState:
    return replace(ThreadState(**_known(ThreadState, stored)), frames=[Call(*row[:5]) for row in stored["frames"]])


def ranks_of(record: Record) -> list[Process]:
    """Return for each rank the process that trains. Before any does, that is the one that a launcher gave the rank."""
    owners = _owners(record)
    processes = [each for each in record.processes if each.pulse and _key(each) not in owners]
    ranked = {_key(each) for each in processes if each.pulse["rank"][1] > 1}
    trains = [each for each in processes if each.pulse.keys() & {"steps", "entered"}]
    launched = [each for each in processes if _key(each) in ranked and _key(each, "parent") not in ranked]
    best: dict[int, Process] = {}
    for process in [*trains, *launched] or processes[:1]:
        rival = best.get(rank := process.pulse["rank"][0], process)
        best[rank] = max(rival, process, key=_claim_to_rank)
    return [best[rank] for rank in sorted(best)]


def _claim_to_rank(process: Process) -> tuple[bool, bool, int]:
    """After a restart, a rank's process is the one that stepped last."""
    return "steps" in process.pulse, "entered" in process.pulse, process.pulse.get("stepped", 0)


def _key(process: Process, which: str = "pid") -> tuple[str, int]:
    return process.header["host"], process.header.get(which, 0)


def _owners(record: Record) -> dict[tuple[str, int], int]:
    """Return for each worker the pid of the process that it works for."""
    return {
        (process.header["host"], pid): process.header["pid"]
        for process in record.processes
        for event in process.of_type("workers")
        for pid in event["pids"]
    }


def snapshot_of(record: Record) -> list[ProcessState]:
    """Return the state of each rank, and then of each other process that has not ended."""
    owners, ranks = _owners(record), ranks_of(record)
    sources = {file: text for process in record.processes for file, text in process.sources.items()}
    states = [_state(process, RANK, None, sources) for process in ranks]
    latest = {_key(process): process for process in record.processes}  # `exec` keeps the pid
    for key, process in latest.items():
        if process.pulse and not process.pulse.get("ended") and key not in map(_key, ranks):
            is_worker = key in owners or process.labels.get(process.pulse["label"]) == labels.FETCH
            owner = owners.get(key, process.header.get("parent"))
            states.append(_state(process, WORKER if is_worker else OTHER, owner, sources))
    return states


def _state(process: Process, role: str, owner: int | None, sources: dict[str, str]) -> ProcessState:
    pulse = process.pulse
    standing = next((each for each in process.of_type("standing") if each["progress"] == pulse["progress"]), {})
    state = ProcessState(
        *_key(process),
        role=role,
        rank=pulse["rank"][0],
        world_size=pulse["rank"][1],
        owner=owner,
        at=pulse["at"] / 1e6,
        moved=pulse["moved"] / 1e6,
        steps=pulse.get("steps", 0),
        step_s=pulse.get("step", 0) / 1e6,
        label=process.labels.get(pulse["label"], "").partition(":")[0],
        threads=[_thread(each) for each in standing.get("threads", ())],
        entered=pulse.get("entered", {}),
        collectives=standing.get("collectives"),
        native=standing.get("native", False),
        state="exited" if pulse.get("ended") else "alive",
        is_lost="failed" in process.facts(),
    )
    if dumps := [frames for text in process.dumps.split("Stack (") if (frames := _dumped(text, process, sources))]:
        # They are later than anything that the process could write itself.
        others = [each for each in dumps if each != dumps[0]]
        named = process.facts().get("dumped_threads", [[0, ""]])
        named = named if len(named) == 1 + len(others) else [named[0], *[[0, ""]] * len(others)]
        state.threads = [
            ThreadState(name, id, each) for (id, name), each in zip(named, [dumps[0], *others], strict=True)
        ]
        state.label, state.native, state.collectives = "", True, None
        state.at += DUMP_AFTER_S + DUMP_EVERY_S * (len(dumps) - len(others) - 1)
    for thread in state.threads:  # a forked process has its parent's frames beneath its own
        forks = [n for n, call in enumerate(thread.frames) if call.file.endswith("multiprocessing/process.py")]
        thread.frames = thread.frames[forks[-1] + 1 :] if forks else thread.frames
    return state


def _dumped(text: str, process: Process, sources: dict[str, str]) -> list[Call]:
    """Return the frames of a stack as `faulthandler` writes it."""
    package = process.header.get("package") or "\0"
    frames = []
    for escaped, line, function in reversed(_DUMPED_FRAME.findall(text)):
        file, function = (_ESCAPE.sub(lambda code: chr(int(code[1][1:], 16)), each) for each in (escaped, function))
        if not file.startswith(f"{package}probe/"):
            is_users = file in sources or not (_LIBRARY.search(file) or file.startswith(package))
            source = "".join(sources.get(file, "").split("\n")[int(line) - 1 : int(line)]).strip()[:200]
            frames.append(Call(file, int(line), function, is_users, source))
    return frames
