"""What a rule returns, and the one place that settles claims to the same time."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from stoker.diagnose.findings import Finding
from stoker.diagnose.timing.activities import Activity, host_total

_LEAST_SHARE_LEFT = 0.3


@dataclass(eq=False)
class Claim(Finding):
    """A finding as its rule sees it, knowing nothing of the other rules."""

    _: KW_ONLY
    covers: Sequence[Activity] = ()  # the samples that it explains
    least_s: float = 0.0  # the saving below which this kind of cost is ordinary


def settle(claims_by_rule: Iterable[Sequence[Claim]]) -> list[Finding]:
    """Return the claims that stand. Time goes to the first rule that claims it, and none saves more than it blames."""
    taken: set[Activity] = set()
    findings: list[Finding] = []
    for claims in claims_by_rule:
        standing = []
        for claim in claims:
            claimed = host_total(claim.covers)
            left = host_total(each for each in claim.covers if each not in taken) / claimed if claimed else 1.0
            claim.saving_s, claim.took_s = left * min(claim.saving_s, claim.took_s), left * claim.took_s
            if left >= _LEAST_SHARE_LEFT and claim.saving_s >= claim.least_s:
                standing.append(claim)
        taken.update(activity for claim in standing for activity in claim.covers)
        findings += standing
    return findings
