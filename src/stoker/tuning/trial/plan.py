"""What the processes of a trial are told, through the environment."""

from typing import NamedTuple

VARIABLE = "STOKER_TRIAL"
# In the trial's folder: the FIFO of the lead process's events, the FIFO of the answers, and the diverted files.
EVENTS, ANSWERS, FILES = "events", "answers", "files"
STOP = 0  # any other answer is the next step to report


class Plan(NamedTuple):
    folder: str
    writable: list[str]  # these need no diverting
    is_profile: bool
    counts_updates: bool  # those of PyTorch's optimizers; otherwise the probe finds the steps
