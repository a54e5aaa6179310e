"""The part of `report.json` on the standstill that a run ended in."""

from typing import Any

from stoker.diagnose.standstill.judging import Standstill
from stoker.diagnose.standstill.waits import name_of
from stoker.record.snapshots import RANK


def standstill_json(standstill: Standstill) -> dict[str, Any]:
    """Return how long it lasted, who waited for whom, and every thread's stack, innermost call first."""
    shown = standstill.shown
    involved = list(dict.fromkeys(id(wait.state) for wait in standstill.waits))
    return {
        "seconds": round(standstill.seconds, 3),
        "hung": standstill.has_hung,
        "summary": [standstill.headline(), *standstill.sentences],
        "waits": [
            {
                "who": wait.who,
                "rank": wait.state.rank,
                "doing": wait.doing,
                "waits_for": [each.who for each in wait.on],
                "locations": [
                    {"file": shown(call.file), "line": call.line, "source": call.source} for call in wait.calls[:3]
                ],
            }
            for wait in standstill.waits
        ],
        "stacks": [
            {
                "who": name_of(state),
                "host": state.host,
                "pid": state.pid,
                "thread": thread.name,
                "frames": [call._replace(file=shown(call.file))._asdict() for call in reversed(thread.frames)],
            }
            for state in sorted(standstill.states, key=lambda each: (id(each) not in involved, each.role != RANK))
            for thread in state.threads
        ],
    }
