"""Read a run record, also one that was cut off."""

import json
from pathlib import Path

from stoker.errors import DataError
from stoker.record.types import VERSION, Process


def read_process(path: Path) -> Process | None:
    process = None
    with path.open("rb") as file:
        for line in file:
            try:
                event = json.loads(line)
            except ValueError:  # the line that was being written when the process died
                break
            if process is None:
                if event["version"] > VERSION:
                    raise DataError(f"{path} has version {event['version']}, from a later Stoker. Upgrade to read it.")
                process = Process(event)
            elif event["type"] == "spans":
                process.span_phases += [event["names"][number] for number in event["phases"]]
                process.span_ends += event["ends"]
                process.step_ends += event["steps"]
            else:
                process.events.append(event)
    return process
