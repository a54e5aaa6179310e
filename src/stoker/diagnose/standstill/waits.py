"""Puts into words what each rank, worker and thread of a snapshot is doing, and whom it waits for."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stoker.diagnose.findings import ranges
from stoker.diagnose.standstill.collectives import Collective, absent_from, calls_of, collective_of
from stoker.host import processes
from stoker.record import labels
from stoker.record.snapshots import RANK, WORKER, Call, ProcessState, ThreadState

# How many times the usual patience each kind of wait gets, since some end by themselves.
BLOCKED, IDLE, BUSY, LONG_WORK, PERSON = 1.0, 1.5, 2.0, 12.0, math.inf
_WORDS = {
    processes.SLEEP: ("sleeping", IDLE),
    processes.LOCK: ("waiting for a lock", BLOCKED),
    processes.FILE_LOCK: ("waiting for a lock on {}", BLOCKED),
    processes.PIPE_READ: ("waiting to read from {}", BLOCKED),
    processes.PIPE_WRITE: ("waiting to write to {}", BLOCKED),
    processes.FIFO_OPEN: ("waiting for the other end of a FIFO to be opened", BLOCKED),
    processes.CHILD: ("waiting for a child process", IDLE),
    processes.SOCKET: ("waiting on a socket", IDLE),
    processes.DISK: ("waiting for the disk", IDLE),
    processes.TERMINAL: ("waiting for input from the terminal", PERSON),
}
_BY_MODULE = {
    "/queue.py": "waiting on a queue",
    "/queues.py": "waiting on a queue",
    "/connection.py": "waiting on a pipe",
}
_LONG_PHASES = labels.EVALUATION, labels.FORWARD_EVAL, labels.CHECKPOINT, labels.COMPILE, labels.CALLBACKS
_LOADING = labels.INPUT, labels.FIRST_BATCH, labels.LOADER_START, labels.LOADER_STOP
_IN_A_STEP = labels.FORWARD, labels.BACKWARD, labels.OPTIMIZER, labels.INPUT


@dataclass(eq=False)
class Wait:
    """What one process or thread is doing, as the words that follow "is"."""

    state: ProcessState
    who: str
    doing: str
    calls: list[Call]  # the user's lines, innermost first
    patience: float = BLOCKED
    on: list["Wait"] = field(default_factory=list)
    collective: Collective | None = None
    remarks: list[str] = field(default_factory=list)
    was_skipped: bool = False  # another rank has made this collective, and less often

    @property
    def has_ended(self) -> bool:
        return self.state.state in ("exited", "gone") and self.collective is None

    @property
    def has_crashed(self) -> bool:
        """Whether it ended by an error of its own, or was killed."""
        return self.has_ended and (self.state.state == "gone" or any(each.frames for each in self.state.threads))

    def is_held_by(self, stuck: set["Wait"]) -> bool:
        """Return whether it cannot go on unless one of these does."""
        held = [each in stuck for each in self.on]
        return any(held) and (all(held) or not (self.collective and self.collective.needs_only_one))


def name_of(state: ProcessState) -> str:
    """Return what a process is called, such as "rank 1" or "worker 4711 of rank 0"."""
    if state.role == RANK:
        return f"rank {state.rank}" if state.world_size > 1 else "the script"
    kind = "worker" if state.role == WORKER else "process"
    return f"{kind} {state.pid}" + f" of rank {state.rank}" * (state.world_size > 1)


def ranks_named(numbers: Iterable[int]) -> str:
    numbers = list(numbers)
    listed = " and ".join(map(str, sorted(numbers))) if len(numbers) == 2 else ranges(numbers, most=6)
    return f"rank{'s' * (len(numbers) > 1)} {listed}"


def users_calls(frames: list[Call]) -> list[Call]:
    return [call for call in reversed(frames) if call.is_users]


class Waits:
    """The waits in one snapshot. `shown` shortens a path."""

    def __init__(self, states: list[ProcessState], shown: Callable[[str], str]) -> None:
        self._states, self._shown = states, shown
        self._ranks = {state.rank: state for state in states if state.role == RANK}

    def all(self) -> list[Wait]:
        """Return the wait of each rank that has not simply finished, each followed by those that it waits for."""
        of_rank = {number: self._of_rank(state) for number, state in self._ranks.items()}
        for wait in of_rank.values():
            if wait.collective is not None:
                self._join(wait, wait.collective, of_rank)
        found: dict[Wait, None] = {}

        def add(wait: Wait) -> None:
            if wait not in found:
                found[wait] = None
                for other in wait.on:
                    add(other)

        # Of two ranks that wait for each other, the one that went ahead has skipped something.
        for wait in sorted(of_rank.values(), key=lambda each: (not each.on, not each.was_skipped, each.state.steps)):
            if not wait.has_ended:
                add(wait)
        return list(found)

    def _at(self, frames: list[Call]) -> str:
        """Return where a stack is: on the user's innermost line, or else on its last."""
        calls = users_calls(frames) or frames[-1:]
        return "".join(f" at {self._shown(call.file).split('site-packages/')[-1]}:{call.line}" for call in calls[:1])

    def _of_rank(self, state: ProcessState) -> Wait:
        frames = state.threads[0].frames if state.threads else []
        if collective := collective_of(state, self._ranks):
            failed = [Call(*row) for row in (state.collectives or {}).get("failed_at") or ()]
            verb = "gone: it failed while waiting" if failed else "waiting"
            doing = f"{verb} in {collective.title}{self._at(failed or frames)}"
            if collective.has_returned and collective.site:
                queued = f"{self._shown(collective.site[1])}:{collective.site[2]}"
                doing = f"waiting{self._at(frames)}, after queueing {collective.title} at {queued},"
            return Wait(state, name_of(state), doing, users_calls(failed or frames), IDLE, collective=collective)
        wait = self._of_process(state)
        is_loading = state.label in _LOADING or any(
            call.file.endswith("/data/dataloader.py") or "/stoker/data/" in call.file for call in frames
        )
        children = [each for each in self._states if (each.host, each.owner) == (state.host, state.pid)]
        if state.state == "alive" and not (frames and frames[-1].is_users and is_loading):
            at_work = (each for each in children if each.role != RANK and _is_at_work(each))
            wait.on += [self._of_process(each) for each in at_work if is_loading == (each.role == WORKER)]
        if wait.on and is_loading:
            wait.doing = f"waiting for a batch{self._at(frames)}"
        return wait

    def _join(self, wait: Wait, collective: Collective, of_rank: dict[int, Wait]) -> None:
        """Say which ranks have not entered a collective."""
        absent = absent_from(wait.state, collective, self._ranks)
        wait.on = [of_rank[rank] for rank in absent if rank in of_rank]
        have = "has" if len(absent) == 1 else "have"
        if wait.on:
            wait.doing += f" for {ranks_named(absent)}, which {have} not entered it"
        elif absent:
            wait.doing += f", and {ranks_named(absent)} {have} no record here"
        else:
            wait.remarks.append("Every rank has entered it, so the calls do not match or the network has failed.")
        own = calls_of(wait.state, collective)
        for other in wait.on[:1]:
            went_past = other.collective or other.has_ended or other.state.steps > wait.state.steps
            if went_past and collective.site and 0 < (theirs := calls_of(other.state, collective)) < own:
                wait.was_skipped, place = True, f"{self._shown(collective.site[1])}:{collective.site[2]}"
                wait.remarks.append(f"Rank {other.state.rank} has made {theirs:,} of the {own:,} calls at {place}.")

    def _of_process(self, state: ProcessState) -> Wait:
        first = state.threads[0] if state.threads else ThreadState("", 0, [])
        wait = Wait(state, name_of(state), "", users_calls(first.frames))
        if state.state != "alive":
            ending = {"stopped": "stopped by a signal", "gone": "gone: it crashed or was killed"}.get(state.state)
            exited = "gone: it raised an error" if first.frames else "gone: it has exited"
            wait.doing = (ending or exited) + self._at(first.frames)
            return wait
        wait.doing, wait.patience = self._doing(state, first)
        if first.waits_in in ("", processes.LOCK):
            for thread in filter(_works_for_the_script, state.threads[1:]):
                doing, patience = self._doing(state, thread)
                who = f"{f'thread {thread.name!r}' if thread.name else 'a thread'} of {name_of(state)}"
                wait.on.append(Wait(state, who, doing, users_calls(thread.frames), patience))
        if not state.label and len(state.threads) > 1:
            wait.remarks.append(f"A native call in {name_of(state)} holds the GIL, so none of its threads can run.")
        return wait

    def _doing(self, state: ProcessState, thread: ThreadState) -> tuple[str, float]:
        """Return the words for what a thread is doing, and the patience that this gets."""
        words, patience = _WORDS.get(thread.waits_in, ("waiting" if state.busy is False and state.label else "", IDLE))
        innermost = thread.frames[-1] if thread.frames else Call("", 0, "", True, "")
        if thread.waits_in in ("", processes.LOCK) and not innermost.is_users:
            if innermost.function in ("join", "_wait_for_tstate_lock"):
                words = "waiting for a thread to end"
            elif inside := next((end for end in _BY_MODULE for c in thread.frames[-4:] if c.file.endswith(end)), None):
                words = _BY_MODULE[inside]
        if any(call.file.endswith("/pdb.py") for call in thread.frames):
            words, patience = "in the debugger", PERSON
        elif any(call.function == "show" and call.file.endswith("/matplotlib/pyplot.py") for call in thread.frames):
            words, patience = "showing a plot", PERSON
        elif state.busy and patience != PERSON:
            words = words if thread.waits_in else "working"
            patience = BUSY if state.role != RANK or state.label in _IN_A_STEP else LONG_WORK
        if state.label in _LONG_PHASES:
            patience = max(patience, LONG_WORK)
        is_pipe = thread.waits_in in (processes.PIPE_READ, processes.PIPE_WRITE)
        target = "" if thread.target.startswith("pipe:") else self._shown(thread.target)
        target = (f"the FIFO {target}" if target else "a pipe") if is_pipe else target or "a file"
        holders = f", which process {' and '.join(thread.holders[:3])} holds open" if thread.holders else ""
        doing = words.format(target) or ("in a native call" if state.native else "")
        return f"{doing}{self._at(thread.frames)}{holders}".strip() or "at a place that is not known", patience


def _is_at_work(state: ProcessState) -> bool:
    """Return whether a worker or another child is in the middle of something, and not waiting for a task."""
    has_users_code = any(users_calls(thread.frames) for thread in state.threads)
    return state.state == "stopped" or (state.state == "alive" and (has_users_code or state.label == labels.FETCH))


def _works_for_the_script(thread: ThreadState) -> bool:
    """Return whether a thread runs the user's code, or makes a batch for Stoker's loader."""
    is_idle = not thread.frames or thread.frames[-1].file.endswith(("/exec/runtime.py", "/threading.py"))
    return bool(users_calls(thread.frames)) or (thread.name.startswith("stoker-worker-") and not is_idle)


def sentences(waits: list[Wait]) -> list[str]:
    """Return a sentence for each wait. Ranks that do the same share one, and so do workers and threads."""
    groups: dict[tuple[bool, str], list[Wait]] = {}
    for wait in waits:
        groups.setdefault((wait.who == f"rank {wait.state.rank}", wait.doing), []).append(wait)
    said = []
    for (are_ranks, doing), alike in groups.items():
        who = ranks_named(each.state.rank for each in alike) if are_ranks else alike[0].who
        who += f" and {len(alike) - 1} more" if len(alike) > 1 and not are_ranks else ""
        said.append(f"{who[0].upper()}{who[1:]} {'is' if len(alike) == 1 else 'are'} {doing}.")
    return said
