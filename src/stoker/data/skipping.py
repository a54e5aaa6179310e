"""The account of bad samples under `on_error="skip"`."""

import logging

from stoker.data.piece import Failure
from stoker.errors import SampleError

_ALWAYS_ALLOWED = 10
_ALLOWED_SHARE = 0.01


class Skipped:
    """Reports each bad sample once, however many epochs meet it, and stops a run that has too many."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}

    def add(self, failures: list[Failure], out_of: int) -> None:
        for failure in failures:
            if failure.sample not in self.problems:
                self.problems[failure.sample] = failure.problem
                logging.getLogger("stoker").warning("Skipped %s: %s", failure.sample, failure.problem)
            if len(self.problems) > max(_ALWAYS_ALLOWED, _ALLOWED_SHARE * out_of):
                raise SampleError(
                    f"{len(self.problems)} of {out_of:,} samples are bad, and skipping stops at "
                    f"{_ALLOWED_SHARE:.0%}. Repair or remove them. "
                    f"The latest was {failure.sample}: {failure.problem}"
                ) from failure.cause
