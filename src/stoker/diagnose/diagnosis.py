"""Applies every rule to a record."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from stoker.diagnose.advice import advice_for
from stoker.diagnose.attribution import lines
from stoker.diagnose.attribution.claims import Claim, settle
from stoker.diagnose.findings import DATA, LEAST_SHARE, LOOP, MEMORY, MODEL, Finding, Note, seconds
from stoker.diagnose.loaders import loaders_of
from stoker.diagnose.rules import (
    compilation_rules,
    device_rules,
    dominance_rules,
    input_rules,
    loop_rules,
    machine_rules,
    memory_rules,
    model_rules,
    operation_rules,
    rank_rules,
    tf_data_rules,
)
from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.standstill.before import record_before
from stoker.diagnose.standstill.judging import Standstill, earlier_pauses, final_standstill
from stoker.diagnose.verdict import verdict_after, verdict_of
from stoker.record.types import Record

_DAMAGE = KeyError, TypeError, IndexError, ValueError, ZeroDivisionError  # what reading a damaged record can raise
# Where two rules claim the same time, the earlier one gets it. So those that know more of the cause come first.
_RULES: list[Callable[[Track], Iterable[Claim]]] = [
    model_rules.anomaly_mode,
    model_rules.tracer,
    loop_rules.keras_calls,
    input_rules.input_waits,
    tf_data_rules.pipeline_waits,
    compilation_rules.repeated_compiles,
    compilation_rules.eager_work,
    operation_rules.element_loops,
    lines.general,
    loop_rules.automatic_collections,
    loop_rules.frequent_checkpoints,
    loop_rules.frequent_evaluation,
    loop_rules.recompiles,
    operation_rules.unused_results,
    operation_rules.unused_gradients,
    operation_rules.repeated_work,
    model_rules.slow_bfloat16,
    model_rules.keras_eager,
    model_rules.slow_optimizer,
    model_rules.padding,
    model_rules.tiny_batches,
    model_rules.slowing_passes,
    model_rules.outlier_steps,
    machine_rules.thread_counts,
    machine_rules.worker_thread_pools,
    machine_rules.spinning_threads,
    operation_rules.partly_used_results,
    operation_rules.dear_backward,
    dominance_rules.dominant_operation,
    dominance_rules.dominant_layer,
    dominance_rules.dominant_in_evaluation,
    model_rules.double_precision,
    memory_rules.kept_graphs,
    memory_rules.page_faults,
    device_rules.blocking_copies,
    device_rules.syncs,
    device_rules.host_bound,
    device_rules.unused_gpu,
    rank_rules.needless_gradient_syncs,
]


@dataclass
class Diagnosis:
    """A run's verdict, its findings with the largest saving first, and its notes."""

    run: ProfiledRun
    verdict: str
    findings: list[Finding]
    notes: list[Note]
    standstill: Standstill | None = None  # in which it ended


def diagnose(record: Record) -> Diagnosis:
    """Return the diagnosis of a run record. A rule that cannot read a damaged record adds a note instead."""
    try:
        standstill = final_standstill(record)
        notes = earlier_pauses(record, standstill)
        notes[:0] = [standstill.note()] if standstill and not standstill.is_finding else []
    except _DAMAGE as error:
        standstill, notes = None, [Note("rule-failed", f"The check for a hang could not read the record: {error!r}.")]
    if standstill is None or not standstill.is_finding:
        found = _diagnose(record)
        return Diagnosis(found.run, found.verdict, found.findings, [*notes, *found.notes], standstill)
    before = _diagnose(record_before(record, standstill))
    findings = [standstill.finding(), *(before.findings if before.run.lead.steps else ())]
    verdict = verdict_after(before.run, standstill)
    return Diagnosis(ProfiledRun(record), verdict, findings, [*notes, *before.notes], standstill)


def _diagnose(record: Record) -> Diagnosis:
    run = ProfiledRun(record)
    notes = [Note("damaged-record", text) for text in record.warnings]
    for track in run.ranks:
        if reason := track.facts.get("failed"):
            stopped = f"Profiling stopped after {seconds(track.process.end / 1e6)} ({reason})"
            notes.append(Note("probe-failed", f"{stopped}; later time counts as other."))
    by_rank = [_findings_of(track, notes) for track in run.ranks]
    findings = by_rank[0] if len(by_rank) == 1 else rank_rules.combine(run, by_rank)
    least_s = LEAST_SHARE * run.lead.reference_s / run.lead.slowdown
    findings = [finding for finding in findings if finding.saving_s >= least_s or finding.area == MEMORY]
    findings.sort(key=lambda finding: -finding.saving_s)
    for finding in findings:
        for name, words in advice_for(run.lead.framework)._asdict().items():
            finding.fix = finding.fix.replace(f"{{{name}}}", words)
    notes += [*memory_rules.memory_notes(run), *machine_rules.machine_notes(run), *device_rules.device_notes(run)]
    notes += [*compilation_rules.compilation_notes(run), *tf_data_rules.pipeline_notes(run)]
    if reason := run.lead.facts.get("not_traced"):
        notes.append(Note("not-traced", f"Not measured: {reason}."))
    if run.lead.facts.get("by_signal") is False:
        text = "Stacks were sampled from another thread, which undercounts pure Python. Phases are exact."
        notes.append(Note("thread-sampling", text))
    return Diagnosis(run, verdict_of(run, findings), findings, notes)


def _findings_of(track: Track, notes: list[Note]) -> list[Finding]:
    """Apply the rules to one rank, and cap each saving where its loader would become the limit."""
    claims = []
    for rule in _RULES:
        try:
            claims.append(list(rule(track)))
        except _DAMAGE as error:
            notes.append(Note("rule-failed", f"The check {rule.__name__} could not read the record: {error!r}."))
    findings = settle(claims)
    # A faster step helps only until the loader's workers cannot keep up.
    timeline = track.timeline
    loaders = [each for each in loaders_of(track) if each.workers and not each.evaluates]
    producing = max((each.least_s for each in loaders), default=0)
    headroom = max(0.0, timeline.loop_s - producing)
    after_loop_s = timeline.edges[-1] - timeline.loop_end
    input_saving_s = max((finding.saving_s for finding in findings if finding.area == DATA), default=0)
    for finding in findings:
        if producing and finding.area in (LOOP, MODEL) and finding.saving_s > headroom + after_loop_s:
            if headroom < LEAST_SHARE * track.reference_s <= input_saving_s:  # or it would go unreported
                finding.evidence.append("The saving comes only once the wait for input has been removed.")
                finding.saving_s = min(finding.saving_s, input_saving_s)
            else:
                finding.evidence.append("The saving stops where the loader would become the limit.")
                finding.saving_s = headroom
    return findings
