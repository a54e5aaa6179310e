"""Decides whether a standstill is a hang, a wait that may end, or long work, and finds the one that a run ended in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stoker.diagnose.findings import STANDSTILL, Finding, Location, Note, seconds
from stoker.diagnose.standstill.waits import BUSY, IDLE, LONG_WORK, Wait, Waits, sentences
from stoker.record.snapshots import RANK, ProcessState, ranks_of, snapshot_of, states_from
from stoker.record.types import Record

_SHORTEST_S, _SHORTEST_STEPS = 3.0, 3  # no shorter standstill is looked into
_PATIENCE_S, _PATIENCE_AT_FIRST_S, _PATIENCE_STEPS = 10.0, 20.0, 10
_UNFLUSHED_S = 1.0  # for which a process may have gone on after its last pulse
_SHUTDOWN_S = 40.0  # torchrun gives its ranks 30 s to end


def shortest_s(step_s: float) -> float:
    """Return how long a run with such steps has to stand still before that is looked into."""
    return max(_SHORTEST_S, _SHORTEST_STEPS * step_s)


@dataclass
class Standstill:
    """A time in which no process ended a step, fetched a batch, or began a pass, a collective or a checkpoint."""

    states: list[ProcessState]
    seconds: float
    shown: Callable[[str], str]  # shortens a path
    longest_s: float = 0.0  # of the earlier ones between two steps, after which the run went on
    worked_s: float = 0.0  # for how much of it a process was at long work

    @cached_property
    def waits(self) -> list[Wait]:
        """Who waits for whom. It is empty if silence proves nothing: a probe has failed, or no stack was taken."""
        ranks = [state for state in self.states if state.role == RANK]
        is_seen = any(state.threads or state.collectives or state.state == "stopped" for state in ranks)
        return Waits(self.states, self.shown).all() if is_seen and not any(each.is_lost for each in ranks) else []

    @cached_property
    def step_s(self) -> float:
        """The time of a usual step, or 0 before the second one."""
        return max((state.step_s for state in self.states if state.role == RANK), default=0.0)

    @cached_property
    def is_deadlock(self) -> bool:
        """Whether a collective waits for a rank that has gone, or that waits for it in turn."""
        stuck = {
            wait for wait in self.waits if wait.has_ended or (wait.collective and not wait.collective.has_returned)
        }
        while free := {wait for wait in stuck if not wait.has_ended and not wait.is_held_by(stuck)}:
            stuck -= free
        return any(wait.collective and wait.is_held_by(stuck) for wait in self.waits)

    @property
    def _causes(self) -> list[Wait]:
        """The waits that wait for no other, or else all."""
        return [wait for wait in self.waits if not wait.on] or self.waits

    @property
    def _factor(self) -> float:
        return max((wait.patience for wait in self._causes), default=1.0)

    @property
    def is_long_work(self) -> bool:
        """Whether it waits for something that may well take long, such as a checkpoint or plain computing."""
        return not self.is_deadlock and self._factor >= LONG_WORK

    @property
    def _waited_s(self) -> float:
        return self.seconds if self.is_long_work else self.seconds - self.worked_s

    @property
    def _usual_patience_s(self) -> float:
        least_s = _PATIENCE_S if self.step_s else _PATIENCE_AT_FIRST_S
        return max(least_s, _PATIENCE_STEPS * self.step_s, 2 * self.longest_s)

    @property
    def is_overdue(self) -> bool:
        """Whether it has lasted long enough to be spoken of while the run goes on."""
        patience_s = _PATIENCE_S if self.is_deadlock else self._factor * self._usual_patience_s
        return bool(self.waits) and self._waited_s >= patience_s

    @property
    def has_hung(self) -> bool:
        """Whether a run that never got past it has hung: nothing was at work, and it lasted far longer than usual."""
        return self.is_deadlock or (self._factor <= IDLE and self._waited_s >= self._usual_patience_s)

    @property
    def is_finding(self) -> bool:
        holds_up_others = any(wait.collective and wait.on for wait in self.waits) or self._factor <= BUSY
        return self.has_hung or self.is_overdue or (holds_up_others and self._waited_s >= self._usual_patience_s)

    @property
    def has_failed(self) -> bool:
        """Whether a collective raised an error, so that there was no wait to speak of."""
        return any(wait.collective and wait.state.state == "exited" for wait in self.waits)

    def headline(self, is_live: bool = False) -> str:
        """Return how long it has lasted. While it lasts, only a deadlock is called a hang."""
        if self.has_failed:
            return "A collective failed, since a rank did not enter it."
        has_steps = any(state.steps for state in self.states)
        usual = f", where one usually takes {seconds(self.step_s)}" if self.step_s else ""
        text = f"no step {'has ' * is_live}ended for {seconds(self.seconds)}{usual}"
        if not has_steps:
            text = f"nothing {'has ' * is_live}moved for {seconds(self.seconds)}, before the first step"
        if self.is_deadlock if is_live else self.has_hung:
            return f"The run {'hangs' if is_live else 'hung'}: {text}."
        return f"{text[0].upper()}{text[1:]}." if is_live else f"At the end of the record, {text}."

    @property
    def sentences(self) -> list[str]:
        """Who waits for whom and where, and then what else is known."""
        return [*sentences(self.waits), *dict.fromkeys(remark for wait in self.waits for remark in wait.remarks)]

    @property
    def locations(self) -> list[Location]:
        """The lines of whoever is waited for, then those of the rest."""
        awaited = [each for wait in self.waits for each in wait.on]
        waits = sorted([*awaited, *self.waits], key=lambda wait: bool(wait.on) and not self.is_deadlock)
        return list(dict.fromkeys(Location(call.file, call.line) for wait in waits for call in wait.calls[:1]))

    def finding(self) -> Finding:
        said = self.sentences
        spent = 0.0 if self.has_failed else self.seconds
        return Finding("standstill", STANDSTILL, said[0], self._fix(), spent, said[1:], self.locations, took_s=spent)

    def note(self) -> Note:
        return Note("standing-still", " ".join([self.headline(), *self.sentences]), self.locations[:3])

    def _fix(self) -> str:
        if crashed := next((wait for wait in self.waits if wait.has_crashed), None):
            return f"Find in the output why {crashed.who} ended. If it gave no error, it may have run out of memory."
        if self.is_deadlock:
            return (
                "Have every rank make the same collectives in the same order. Look for a condition that differs "
                "between ranks around one, and for ranks with unequal numbers of batches."
            )
        if any(wait.on and not wait.collective for wait in self.waits):
            return "Find why that worker or thread does not leave its line, and give what it waits for a time limit."
        if any(wait.on for wait in self.waits):
            return "Find why that rank does not leave its line. If only some ranks take that path, all others wait."
        return "Find why that line does not return, and give what it waits for a time limit."


def final_standstill(record: Record) -> Standstill | None:
    """Return the standstill in which the record ends, or which the run left only to be stopped or to fail."""
    ending = next(iter(record.monitor.of_type("exit")), None) if record.monitor else None
    was_stopped = bool(_events(record, "signal")) or bool(ending and ending.get("stopped_early"))
    if ending and not (ending["code"] or was_stopped):
        return None
    found = [each for each in _recorded(record) if _is_last(record, *each, ending)]
    standstill = max((each for _, each in found), key=lambda each: each.seconds, default=None)
    if standstill is None:
        standstill = _unrecorded(record, has_ended=ending is not None)
        if standstill and standstill.has_failed and was_stopped:  # one rank was merely stopped before the other
            return None
    if standstill is None or not standstill.waits:
        return None
    # Start-up is all long work, and so may be what comes before an error.
    has_raised = ending is not None and not was_stopped and 0 < ending["code"] < 128
    is_routine = standstill.is_long_work and (has_raised or not standstill.step_s)
    return standstill if standstill.is_finding or not is_routine else None


def earlier_pauses(record: Record, final: Standstill | None) -> list[Note]:
    """Return a note on the longest standstill that was spoken of, and after which the run went on."""
    over = [each for event, each in _recorded(record) if "until" in event and event.get("overdue")]
    longest = max((each for each in over if not final or each.states != final.states), key=_length, default=None)
    if longest is None:
        return []
    text = f"The run stood still for {seconds(longest.seconds)}, and then went on. At that time:"
    return [Note("long-pause", " ".join([text, *longest.sentences]), longest.locations[:3])]


def _length(standstill: Standstill) -> float:
    return standstill.seconds


def _events(record: Record, kind: str) -> list[dict[str, Any]]:
    return record.monitor.of_type(kind) if record.monitor else []


def _recorded(record: Record) -> list[tuple[dict[str, Any], Standstill]]:
    """Return each standstill that the monitor saw, by its last snapshot before any process went."""
    best: dict[int, dict[str, Any]] = {}
    for event in _events(record, "standstill"):
        if _living(event) >= _living(best.get(event["since"], event)):
            best[event["since"]] = event
    moved = {event["since"]: event["at"] for event in _events(record, "moved")}
    latest = max((each["at"] for kind in ("system", "alive", "exit") for each in _events(record, kind)[-1:]), default=0)
    found = []
    for since, event in best.items():
        spent = (max(moved.get(since, latest), event["at"]) - since) / 1e6
        standstill = Standstill(states_from(event["processes"]), spent, record.shown_path)
        standstill.longest_s, standstill.worked_s = event["longest_s"], event["worked_s"]
        found.append((event | ({"until": moved[since]} if since in moved else {}), standstill))
    return found


def _living(event: dict[str, Any]) -> int:
    return sum(state["state"] in ("alive", "stopped") for state in event["processes"])


def _is_last(record: Record, event: dict[str, Any], standstill: Standstill, ending: dict[str, Any] | None) -> bool:
    """Return whether no step followed a standstill, nor anything else but the run's end."""
    stepped = {(each.header["host"], each.header["pid"]): each.pulse.get("stepped", 0) for each in ranks_of(record)}
    if any(stepped.get((state.host, state.pid), 0) / 1e6 > state.at + _UNFLUSHED_S for state in standstill.states):
        return False
    if "until" not in event:
        return True
    signals = [each["at"] for each in _events(record, "signal") if each["at"] >= event["since"]]
    if signals:  # what moved after it was the shutdown
        return bool(signals[0] <= event["until"] + _UNFLUSHED_S * 1e6)
    allowed_s = _SHUTDOWN_S if standstill.is_finding else _SHORTEST_S
    return ending is not None and bool(ending["at"] - event["until"] <= allowed_s * 1e6)


def _unrecorded(record: Record, has_ended: bool) -> Standstill | None:
    """Return a standstill that the monitor did not see: it was killed first or held up too, or a collective failed."""
    states = snapshot_of(record)
    living = [state for state in states if state.state == "alive"]
    spent = min((state.at - state.moved for state in living if state.role == RANK), default=0.0)
    standstill = Standstill(states, spent, record.shown_path)
    if standstill.has_failed:
        return standstill if has_ended and standstill.is_deadlock else None
    moved = max((state.moved for state in states), default=0.0)
    standstill.seconds = min(spent, max((state.at for state in living), default=0.0) - moved)
    return standstill if standstill.seconds >= shortest_s(standstill.step_s) else None
