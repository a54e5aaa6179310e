"""The sentences that open a report: what limits the steady loop, its rate, and then start-up."""

from stoker.diagnose.findings import DATA, END, LOOP, START, Finding, rate, seconds
from stoker.diagnose.loaders import loaders_of
from stoker.diagnose.run import ProfiledRun
from stoker.diagnose.standstill.judging import Standstill
from stoker.diagnose.steady import SteadyLoop
from stoker.diagnose.timing.timeline import INPUT_PHASES, MODEL_PHASES
from stoker.record import labels

_THE_MODEL = "The model"
_LIMITS = {
    _THE_MODEL: MODEL_PHASES,
    DATA: INPUT_PHASES,
    "Validation": ("evaluation",),
    "Communication": ("communication",),
    LOOP: ("other", "callbacks", "checkpoint", "gc"),
}


def verdict_of(run: ProfiledRun, findings: list[Finding]) -> str:
    wall = seconds(run.wall_s)
    if not run.record.processes:
        return f"No Python process was seen in this run of {wall}, so there is nothing to diagnose."
    if not run.lead.steps:
        where = "its hottest lines are below" if run.lead.activities else "it was too short to sample"
        return f"No training step was seen in this run of {wall}; {where}. Mark steps with stoker.step()."
    loop = SteadyLoop(run.lead)
    in_loop = next((finding for finding in findings if finding.area not in (START, END)), None)
    if in_loop is None:
        limit = _largest_part(loop)
    else:
        share, place = in_loop.saving_s / run.wall_s, findings.index(in_loop)
        verb = "limited" if in_loop.saving_s >= 0.15 * run.lead.timeline.loop_s else "slowed"
        which = f"fix {place + 1}" if place else "the first fix"
        limit = f"{in_loop.area} {verb} this run: {which} below would save about {seconds(in_loop.saving_s)}"
        limit += f" of {wall} ({share:.0%})." if share >= 0.005 else f" of {wall}."
    return " ".join(filter(None, [limit, _rate(loop), _start(run, findings)]))


def verdict_after(run: ProfiledRun, standstill: Standstill) -> str:
    """Return the verdict of a run that stopped moving. `run` is what came before."""
    return " ".join([standstill.headline(), *([_rate(SteadyLoop(run.lead))] if run.lead.steps > 2 else [])])


def _largest_part(loop: SteadyLoop) -> str:
    timeline = loop.track.timeline
    spans = {name: timeline.in_phase(*phases) & loop.spans for name, phases in _LIMITS.items()}
    times = {name: float(timeline.durations[among].sum()) for name, among in spans.items()}
    # While the device works through its queue, the model is the limit whatever the host is doing.
    for name in (DATA, LOOP):
        exposed = float(timeline.exposed[spans[name]].sum())
        times[_THE_MODEL] += times[name] - exposed
        times[name] = exposed
    # So is a loss, or a layer, that is computed outside any module.
    bare = (each for each in loop.track.traces.operations if each.kind == labels.OTHER and each.row["builds_graph"])
    bare_s = min(times[LOOP], sum(each.forward_s for each in bare))
    times[_THE_MODEL], times[LOOP] = times[_THE_MODEL] + bare_s, times[LOOP] - bare_s
    if not timeline.total(*MODEL_PHASES):
        return "Only the ends of this run's steps were seen, so its time is given by line."
    limit, whole = max(times, key=times.__getitem__), sum(times.values()) or 1

    def share(name: str) -> str:
        return f"{times[name] / whole:.0%}" if times[name] >= 0.01 * whole else "under 1%"

    others = [f"the model {share(_THE_MODEL)}"] * (limit != _THE_MODEL)
    if limit != DATA:
        others.append(f"waiting for data {share(DATA)}" if measures_input(loop.track.run) else "no loader was seen")
    return (
        f"{limit} limited this run, with {share(limit)} of the loop ({'; '.join(others)}), and no fix stands out there."
    )


def measures_input(run: ProfiledRun) -> bool:
    """Return whether the wait for training batches was timed, which takes a loader that the probe knows."""
    return any(loader.totals["batches"] and not loader.evaluates for loader in loaders_of(run.lead))


def _rate(loop: SteadyLoop) -> str:
    counted = loop.samples_per_step is not None and loop.samples_per_step[1] == "the loader's batches"
    per_s, unit = (loop.samples_per_s, "samples") if counted else (loop.steps_per_s, "steps")
    text = f"The loop ran at {rate(per_s or 0)} {unit} a second"
    if not counted and loop.samples_per_s:
        return f"{text}, or {rate(loop.samples_per_s)} samples by the first dimension of the model's input."
    return f"{text}."


def _start(run: ProfiledRun, findings: list[Finding]) -> str:
    spent = run.lead.timeline.total("startup")
    saving = max((finding.saving_s for finding in findings if finding.area == START), default=0)
    if saving:
        return f"Start-up took {seconds(spent)}, of which a fix would save {seconds(saving)}."
    return f"Start-up took {seconds(spent)}." if spent >= 0.1 * run.wall_s else ""
