"""`report.json`: the diagnosis as plain values. The terminal summary and the page are made from it too."""

from collections import Counter
from typing import Any

import numpy as np

from stoker.diagnose.diagnosis import Diagnosis
from stoker.diagnose.findings import Location
from stoker.diagnose.loaders import ProfiledLoader, loaders_of
from stoker.diagnose.rules.memory_rules import growth_lines
from stoker.diagnose.run import ProfiledRun, Track
from stoker.diagnose.steady import SteadyLoop
from stoker.diagnose.timing.activities import hottest_lines, main_callee
from stoker.diagnose.verdict import measures_input
from stoker.record import labels
from stoker.report.calls.hot_calls import hot_calls
from stoker.report.noise import step_noise
from stoker.report.standstill import standstill_json

VERSION = 1
_HOT_LINES, _LEAST_HOT_SHARE, _OPERATORS = 12, 0.01, 100


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    """Return the contents of `report.json`."""
    run = diagnosis.run
    lead, loop = run.lead, SteadyLoop(run.lead)
    trained = lead.process.of_type("trainer")
    stopped = any(each.get("stopped_early") for each in (run.exit or {}, *(track.facts for track in run.ranks)))
    return {
        "version": VERSION,
        "wall_s": round(run.wall_s, 6),
        "steps": lead.steps,
        "phases": _phases(lead),
        "verdict": diagnosis.verdict,
        "findings": [
            {
                "name": finding.name,
                "cause": finding.cause,
                "evidence": finding.evidence,
                "fix": finding.fix,
                "saving_s": round(float(finding.saving_s), 3),
                "took_s": round(float(finding.took_s), 3),
                "changes_results": finding.changes_results,
                "locations": [location_of(run, each) for each in finding.locations],
            }
            for finding in diagnosis.findings
        ],
        "notes": [
            {"name": note.name, "text": note.text, "locations": [location_of(run, each) for each in note.locations]}
            for note in diagnosis.notes
        ],
        "standstill": diagnosis.standstill and standstill_json(diagnosis.standstill),
        "health": [finding for event in trained for finding in event["health"]],
        "callbacks": dict(sum((Counter(event["callbacks"]) for event in trained), Counter()).most_common()),
        "exchange": _exchange(lead),
        "status": "stopped early" if stopped else "finished" if run.exit else "running or killed",
        "exit_code": run.exit and run.exit["code"],
        "command": run.machine.get("command", []),
        "loop_s": round(lead.timeline.loop_s, 6),
        "step_s": {f"p{p}": round(float(np.percentile(loop.step_seconds, p)), 6) for p in (50, 95, 100) if lead.steps},
        "step_noise": step_noise(lead.timeline),
        "steps_per_s": loop.steps_per_s,
        "samples_per_s": loop.samples_per_s,
        "samples_counted_by": loop.samples_per_step and loop.samples_per_step[1],
        "cpu_s": _cpu_seconds(run),
        "slowed_by_others": round(lead.slowdown, 2),
        "framework": lead.framework,
        "not_measured": _not_measured(run),
        "modules": [_rounded(row) for row in lead.traces.modules],
        "operators": [_rounded(row) for row in lead.traces.operators[:_OPERATORS]],
        **_arithmetic(loop),
        "memory": _memory(loop),
        "hot_lines": _hot_lines(run),
        "hot_calls": _hot_calls(run),
        "loaders": [
            _loader(loader) for loader in loaders_of(lead) if loader.totals["batches"] and not loader.only_warmed_up
        ],
        "ranks": [{"rank": track.rank, "steps": track.steps, "phases": _phases(track)} for track in run.ranks],
        "device_idle_s": _device_idle(lead),
        "machine": {name: run.machine.get(name) for name in ("cores", "host_cores", "quota", "memory")},
        "environment": lead.facts.get("environment", {}),
    }


def _phases(track: Track) -> dict[str, float]:
    return {"startup": 0.0, "input": 0.0} | {phase: round(spent, 6) for phase, spent in track.timeline.totals.items()}


def _rounded(row: dict[str, Any]) -> dict[str, Any]:
    return {key: round(value, 6) if isinstance(value, float) else value for key, value in row.items() if key != "made"}


def _cpu_seconds(run: ProfiledRun) -> float | None:
    """Return the CPU time of all the run's processes. The monitor also sees those without a probe."""
    own = sum(reading.get("cpu_s", 0) for track in run.tracks for reading in track.process.of_type("usage")[-1:])
    return round(max([own, *(reading["cpu_s"] for reading in run.system[-1:])]), 3) or None


def _not_measured(run: ProfiledRun) -> list[str]:
    """Return the parts of the report whose zeros or empty lists say nothing."""
    lead = run.lead
    measured = {
        "input": measures_input(run),
        "modules": lead.traces.modules,
        "operators": lead.traces.operators,
        "queued": any("queued_s" in reading for reading in lead.process.of_type("usage")),
    }
    return [name for name, found in measured.items() if not found]


def _arithmetic(loop: SteadyLoop) -> dict[str, Any]:
    """Return a step's FLOPs, their rate over the steady loop, and its share of the device's peak."""
    flops, peak = loop.track.traces.flops_per_step, loop.track.facts.get("peak_flops")
    rate = flops * loop.steps_per_s if flops and loop.steps_per_s else None
    return {
        "flops_per_step": flops,
        "flops_per_s": rate and round(rate),
        "peak_flops_per_s": peak and round(peak),
        "share_of_peak": round(min(rate / peak, 1.0), 4) if rate and peak else None,
    }


def _memory(loop: SteadyLoop) -> dict[str, Any]:
    track = loop.track
    kinds = "weights", "gradients", "optimizer", "activations"
    return {
        "peak_bytes": loop.peak_bytes,
        "device_peak_bytes": track.facts.get("device_peak_bytes"),
        "growth_bytes_per_step": round(loop.growth_bytes_per_step) if loop.peak_bytes and track.steps else None,
        **{f"{kind}_bytes": track.traces.memory.get(kind) for kind in kinds},
        "locations": [location_of(track.run, each) for each in growth_lines(track)] if track.steps else [],
    }


def _exchange(track: Track) -> dict[str, Any] | None:
    """Return the mean bytes and seconds of a step's gradient synchronisation, if the trainer recorded any."""
    events = track.process.of_type("exchange")
    if not (steps := [row for event in events for row in event["steps"]]):
        return None
    _, sent, spent = np.mean(steps, axis=0).tolist()
    return {
        "mode": events[-1]["mode"],
        "bytes_per_step": sent,
        "seconds_per_step": round(spent, 6),
        "share_of_plain": round(sent / events[-1]["whole_bytes"], 6),
    }


def _device_idle(track: Track) -> dict[str, float] | None:
    """Return by phase the host time during which the GPU had no work left, or None without a GPU."""
    timeline = track.timeline
    if not len(track.process.lags):
        return None
    return {phase: round(timeline.exposed_total(phase), 6) for phase in timeline.totals}


def location_of(run: ProfiledRun, location: Location) -> dict[str, Any]:
    return {
        "file": run.record.shown_path(location.file),
        "line": location.line,
        "source": run.code.text(location)[:300],
    }


def _hot_lines(run: ProfiledRun) -> list[dict[str, Any]]:
    by_line: dict[Location, list[Any]] = {}
    for activity in run.lead.activities:
        if activity.kind != labels.THREAD:
            for line in hottest_lines([activity])[:1]:
                by_line.setdefault(line, []).append(activity)
    rows = []
    for line, activities in by_line.items():
        phases: Counter[str] = Counter()
        for activity in activities:
            phases[activity.phase] += activity.host_s
        callee = "import" if all(each.call_site.importing for each in activities) else main_callee(activities)
        spent = round(phases.total(), 3)
        rows.append(
            {**location_of(run, line), "seconds": spent, "phase": phases.most_common(1)[0][0], "callee": callee}
        )
    rows = [row for row in rows if row["seconds"] >= _LEAST_HOT_SHARE * run.wall_s]
    return sorted(rows, key=lambda row: -row["seconds"])[:_HOT_LINES]


def _hot_calls(run: ProfiledRun) -> list[dict[str, Any]]:
    found = hot_calls(run.lead)
    least_s = _LEAST_HOT_SHARE * sum(hot.seconds for hot in found)
    return [
        {"call": call, "phase": phase, "seconds": round(spent, 6), "locations": [location_of(run, at) for at in lines]}
        for lines, phase, spent, call in found[:_HOT_LINES]
        if spent >= least_s
    ]


def _loader(loader: ProfiledLoader) -> dict[str, Any]:
    return {
        "kind": loader.site["kind"],
        "dataset": loader.site.get("dataset"),
        "use": "evaluation" if loader.evaluates else "training",
        "workers": loader.workers,
        "batch_size": loader.site.get("batch_size"),
        "batches": loader.totals["batches"],
        "wait_s": round(loader.wait_s, 3),
        "work_s": round(loader.work_s, 3),
        "work_cpu_s": round(loader.work_cpu_s, 3),
        "blocked_s": round(loader.blocked_s, 3),
        "stages": loader.stages,
        "locations": [location_of(loader.track.run, each) for each in loader.made_at()[-1:]],
    }
