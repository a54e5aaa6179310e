"""Tell the user what is wrong with annotations, as they are opened."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence

from stoker.conventions import BOXES
from stoker.errors import warn
from stoker.sources.annotated.annotations import NO_IMAGE, Annotations, Problem

_FEWEST_JUDGED, _MOST_CLIPPED = 10, 0.4


@contextlib.contextmanager
def unreported() -> Iterator[None]:
    """Keep `report` quiet, for a caller that lists the problems itself."""

    def is_other(record: logging.LogRecord) -> bool:
        return record.pathname != __file__

    (logger := logging.getLogger("stoker")).addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def report(problems: Sequence[Problem], where: str) -> None:
    """Log how many blemishes of each kind were mended, and how many samples have faults."""
    logger = logging.getLogger("stoker")
    counts = Counter((each.kind, each.outcome) for each in problems if not each.is_fault)
    if counts:
        said = "; ".join(f"{count:,} x {kind}, {outcome}" for (kind, outcome), count in counts.items())
        logger.warning(
            "Mended in %s: %s. For one, %s.", where, said, next(p.detail for p in problems if not p.is_fault)
        )
    if faults := [each for each in problems if each.is_fault and each.image != NO_IMAGE]:
        message = '%d sample(s) of %s will be errors, or skipped under on_error="skip". For one, %s.'
        logger.warning(message, len({each.image for each in faults}), where, faults[0].detail)


def warn_of_other_units(annotations: Annotations, where: str) -> None:
    """Warn if the boxes as a whole look as if they were written by another convention than the format's."""
    boxes = annotations.of_objects[BOXES]
    clipped = sum(each.outcome == "clipped" for each in annotations.problems)
    remedy = "Correct the file, or name its format= if it is right."
    if len(boxes) and boxes[:, 2:].max() <= 2 < annotations.sizes.min():
        warn(f"Every box of {where} lies within two pixels of the corner, so they may be shares of the sides. {remedy}")
    elif len(boxes) >= _FEWEST_JUDGED and clipped > _MOST_CLIPPED * len(boxes):
        warn(
            f"{clipped:,} of the {len(boxes):,} boxes of {where} reach over their image's edge, so they may give far "
            f"corners for sides, or be for images of another size. {remedy}"
        )
