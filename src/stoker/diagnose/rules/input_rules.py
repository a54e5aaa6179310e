"""Rules that explain why training waits for its input."""

import re
from collections import Counter
from collections.abc import Iterator

from stoker.diagnose.attribution.causes import Cause, known_cause
from stoker.diagnose.attribution.claims import Claim
from stoker.diagnose.findings import DATA, MACHINE, Location, seconds
from stoker.diagnose.loaders import ProfiledLoader, Workers, loaders_of
from stoker.diagnose.run import Track
from stoker.diagnose.timing.activities import Activity, host_total, hottest_lines, longest, main_callee, total
from stoker.diagnose.timing.timeline import LOADER_KINDS
from stoker.record import labels

# Below these shares of the run, waiting for input is ordinary in a sound script.
_WAIT_SHARE, _ROW_BY_ROW_SHARE, _TURNOVER_SHARE = 0.1, 0.15, 0.08
_TRIVIAL_SAMPLE_S = 30e-6
_UNKNOWN_REMOVABLE = 0.93
# The share of the work that the fused path removes, from the benchmarks.
_FOLDER_REMOVABLE, _IN_MEMORY_REMOVABLE = 0.6, 0.95
_IN_MEMORY = r"torchvision\.datasets\.(cifar\.CIFAR100?|mnist\.(K|Fashion)?MNIST)"  # but not their subclasses
_FETCHER = re.compile(r"Fetcher\.fetch(\.<locals>\.<listcomp>)?$")
_CHANGE_THE_IMPORT = "change one import: `from stoker.torch import DataLoader`"
_TRANSFORM = re.compile(
    r"(?:torchvision\.transforms|albumentations)\S*\.([A-Z]\w+)\.(?:forward|transform|apply|__call__)"
)
_TUNING_MENDS = "no-workers", "too-few-workers", "needless-workers", "worker-restarts"


def input_waits(track: Track) -> Iterator[Claim]:
    """Yield the findings on each loader that the process waits for."""
    for loader in (each for each in loaders_of(track) if each.site["kind"] != "tf.data"):
        restarts = _new_iterator_each_batch(loader)
        findings = [restarts] if restarts else [*filter(None, [_worker_restarts(loader)]), *_slow_batches(loader)]
        _offer_our_loader(loader, findings)
        waiting = [each for each in track.activities if each.loader == loader.number]
        for finding in findings:
            finding.covers = [*finding.covers, *waiting]
        yield from findings


def _offer_our_loader(loader: ProfiledLoader, findings: list[Claim]) -> None:
    """Add the drop-in DataLoader to the first fix, where its fused pipelines or its tuned workers would help."""
    if not loader.is_torch or not findings or findings[0].name == "iterator-per-batch":
        return
    first = max(findings, key=lambda finding: finding.saving_s)
    modules = {frame.module for each in loader.work for frame in each.call_site.beneath}
    known = _FOLDER_REMOVABLE if "torchvision.datasets.folder" in modules else None
    if re.fullmatch(_IN_MEMORY, str(loader.site.get("dataset_type"))):
        known = _IN_MEMORY_REMOVABLE
    has_own_code = any(each.call_site.under_library for each in loader.work)
    change = "start the script with `stoker run`" if loader.by_trainer else _CHANGE_THE_IMPORT
    if known and not has_own_code and first.name == "image-preprocessing":
        _, alternative, workers = first.fix.partition(" Or set ")
        first.fix = f"{change[0].upper()}{change[1:]}, which fuses the transforms that it knows.{alternative}{workers}"
        first.saving_s, first.took_s = loader.saving_from_less_work(known), loader.own_s
    elif known and not has_own_code:
        saving = seconds(loader.saving_from_less_work(known))
        first.fix += f" Or {change}. If it knows these transforms, that saves about {saving}."
    elif first.name == "row-by-row" and loader.site.get("dataset") == "TensorDataset":
        first.fix += f" Or {change}, which does that."
    elif first.name in _TUNING_MENDS or (first.name == "input-latency" and "num_workers" in first.fix):
        first.fix += f" Or {change}." if loader.by_trainer else f" Or {change}, without num_workers."
    else:
        return
    first.evidence.append("`stoker profile --swap-loader` tries our loader on the unedited script.")


def _waiting(loader: ProfiledLoader) -> str:
    """Return the sentence of evidence on how long the loop waited for this loader."""
    who = "Evaluation" if loader.evaluates else "Training"
    share, each = loader.wait_s / loader.track.run.wall_s, loader.wait_s / max(loader.totals["batches"], 1)
    workers = f"{loader.workers} worker{'s' * (loader.workers > 1)}" if loader.workers else "no workers"
    return (
        f"{who} waited {seconds(loader.wait_s)} for batches ({share:.0%} of the run, {seconds(each)} each), "
        f"with {workers}."
    )


def _new_iterator_each_batch(loader: ProfiledLoader) -> Claim | None:
    passes, batches = loader.totals["passes"], loader.totals["batches"]
    one_batch = 0 < (loader.site.get("samples") or 0) <= (loader.site.get("batch_size") or 0)
    if passes < 8 or batches > 1.5 * passes or not loader.is_torch or one_batch:
        return None
    spent = loader.waited(*LOADER_KINDS)
    if loader.workers:
        overhead = spent - batches * 0.0005
    else:  # the batch itself must be made either way
        overhead = spent - total(a for a in loader.work if "fetch" in _all_modules(a) or a.call_site.under_library)
    # Dropping an iterator frees its order, which shows in the call of `next`.
    dropping = loader.track.sampled(lambda a: a.phase == "other" and a.call_site.native == "next")
    overhead += total(dropping)
    if overhead < _TURNOVER_SHARE * loader.track.reference_s:
        return None
    return Claim(
        "iterator-per-batch",
        DATA,
        "A new DataLoader iterator is made for every batch, which shuffles and starts its workers again.",
        "Make the iterator once, before the loop, or write `for batch in loader`.",
        overhead / loader.track.slowdown,
        [f"{passes:,} iterators gave {batches:,} batches, and took {seconds(spent)}."],
        [*loader.iterated_at(), *loader.made_at()],
        changes_results=True,
        took_s=spent + total(dropping),
        covers=dropping,
    )


def _all_modules(activity: Activity) -> str:
    return " ".join(frame.module for frame in activity.call_site.beneath)


def _first_batch_delay_s(loader: ProfiledLoader) -> float:
    """Return how much longer the passes' first batches took than ordinary batches, as the workers started."""
    first_batches = loader.totals["passes"] * loader.work_s / max(loader.totals["batches"], 1)
    return max(0.0, loader.waited(labels.FIRST_BATCH) - first_batches)


def _worker_restarts(loader: ProfiledLoader) -> Claim | None:
    passes = loader.totals["passes"]
    if not loader.workers or not loader.is_torch or passes < 2:
        return None
    starts = sum(event["number"] == loader.number for event in loader.track.process.of_type("workers"))
    restarted = len({worker.process.header["pid"] for worker in loader.worker_tracks}) > loader.workers
    turnover_s = loader.waited(labels.LOADER_START, labels.LOADER_STOP) + _first_batch_delay_s(loader)
    saving = turnover_s * (passes - 1) / passes / loader.track.slowdown
    if starts < 2 or not restarted or saving < _TURNOVER_SHARE * loader.track.reference_s:
        return None
    return Claim(
        "worker-restarts",
        DATA,
        "The DataLoader's workers are started again for every epoch.",
        "Make the loader once, before the epochs."
        if loader.site.get("persistent")
        else f"Pass {loader.argument('persistent_workers')}=True.",
        saving,
        [
            f"{passes:,} passes each lost {seconds(turnover_s / passes)} to starting and stopping workers.",
            "Lasting workers draw other random numbers, and do not see later changes to the dataset.",
        ],
        [*loader.made_at("persistent_workers|num_workers"), *loader.iterated_at()],
        changes_results=True,
        took_s=turnover_s,
    )


def _slow_batches(loader: ProfiledLoader) -> Iterator[Claim]:
    """Yield the findings on waiting in mid-pass: slow work, or the wrong number of workers."""
    wall_s = loader.track.reference_s
    steady_s = loader.wait_s - (_first_batch_delay_s(loader) if loader.workers else 0)
    if steady_s < 0.03 * wall_s:
        return
    if loader.site["kind"] == "stoker" and not any(
        each.call_site.under_library or (loader.workers and each.call_site.users) for each in loader.work
    ):
        yield from _slow_stage(loader, steady_s)
        return
    if special := _pinned_workers(loader) or _needless_workers(loader, steady_s):
        yield from [special] * (special.saving_s >= _WAIT_SHARE * wall_s)
        return
    groups = _groups(loader)
    findings = [finding for cause, group in groups.items() if (finding := _slow_work(loader, cause, group, steady_s))]
    has_main_cause = any(cause and host_total(group) > 0.6 * host_total(loader.work) for cause, group in groups.items())
    if not (findings or has_main_cause) and loader.work and (spread := _slow_work(loader, None, loader.work, steady_s)):
        findings = [spread]  # no one cause is large enough, but together they are
    workers = loader.best_workers() if loader.is_torch else Workers(0, 0.0)
    saving = min(workers.saving_s, steady_s)  # more workers do not start any sooner
    best = max(findings, key=lambda finding: finding.saving_s, default=None)
    # Where the work is a wait, that is the cause to name, and more workers are the usual way to mend it.
    if best is not None and best.name in ("input-latency", "slow-storage"):
        best.saving_s = max(best.saving_s, saving)
    workers_come_first = (
        best is None or saving > best.saving_s or (best.name == "image-preprocessing" and not workers.threads)
    )
    # In a framework's single pass, nothing is made twice that could be kept, and workers are the one sure fix.
    is_single_pass = loader.totals["passes"] == 1 and not loader.workers and loader.track.framework == "lightning"
    workers_come_first |= is_single_pass and best is not None and best.name == "slow-sample"
    if saving >= _WAIT_SHARE * wall_s and workers_come_first:
        findings = [
            *(finding for finding in findings if finding is not best),
            _too_few_workers(loader, workers, saving),
        ]
    elif best is not None and loader.is_torch:
        if saving >= 0.03 * wall_s:
            best.fix += f" Or set {_settings(loader, workers)}, which would save about {seconds(saving)}."
        elif best.name != "row-by-row":
            best.evidence.append("More workers would not help: the cores are already busy.")
    yield from findings


def _groups(loader: ProfiledLoader) -> dict[Cause | None, list[Activity]]:
    """Group the loader's work by known cause, with None for the rest."""
    groups: dict[Cause | None, list[Activity]] = {}
    for activity in loader.work:
        groups.setdefault(known_cause(activity.call_site.call_path, "input"), []).append(activity)
    return groups


def _slow_work(loader: ProfiledLoader, cause: Cause | None, group: list[Activity], steady_s: float) -> Claim | None:
    """Return the finding for one group of the loader's work, or None if removing it would save little."""
    wall_s, everything = loader.track.reference_s / loader.track.slowdown, host_total(loader.work)
    own = [each for each in group if each.call_site.under_library or (not loader.is_torch and each.call_site.users)]
    samples = loader.totals["batches"] * (loader.site.get("batch_size") or 1)
    trivial = cause is None and loader.is_torch and loader.own_s < _TRIVIAL_SAMPLE_S * samples
    if cause is None and not trivial:
        group = own if host_total(own) > 0.3 * host_total(group) else group
    share = host_total(group) / everything
    took_s = share * loader.own_s
    removable = cause.removable if cause else 0.85 if trivial else _UNKNOWN_REMOVABLE
    saving = loader.saving_from_less_work(share * removable)
    saving = min(saving, steady_s + max(0.0, saving - loader.wait_s))
    least = cause.least_share if cause else _ROW_BY_ROW_SHARE if trivial else _WAIT_SHARE
    if saving < least * wall_s or share < 0.15:
        return None
    if cause and cause.name == "image-preprocessing" and steady_s < least * wall_s:
        return None  # augmenting is what workers are for, and they keep up
    lines = hottest_lines(own)
    returned = host_total(each for each in group if _FETCHER.search(each.call_site.call_path))
    if returned > host_total(own) and not trivial:
        lines = [*loader.track.run.code.ending_of_method(loader.site.get("dataset", ""), "__getitem__")[:2], *lines]
    settings = loader.track.run.code.find(cause.setting)[:2] if cause and cause.setting else []
    if len(lines) < 2 or (cause and cause.waits):
        lines = [*settings, *lines[:1], *loader.made_at()[:1], *lines[1:]]
    else:
        lines = [*lines[:2], *loader.made_at()]
    evidence = [_waiting(loader), f"This is {share:.0%} of the work of making them."]
    if saving > 1.2 * loader.wait_s:
        evidence.append("The workers also take cores from the model.")
    if cause and own and loader.is_torch and (callee := main_callee(own)):
        evidence.append(f"Most of it is in the call to {callee}.")
    if cause and cause.name == "image-preprocessing" and (slowest := _slowest_transform(group)):
        name, part = slowest
        return Claim(
            "slow-transform",
            DATA,
            f"Training waits for input: one transform, {name}, is most of the work of loading.",
            "Crop or resize before it, so that it sees fewer pixels; or apply it less often, or on whole batches.",
            loader.saving_from_less_work(0.9 * share * part),
            [_waiting(loader), f"It is {share * part:.0%} of the work of making them."],
            [*loader.track.run.code.find(rf"\b{name}\(")[:1], *lines],
            changes_results=True,
            took_s=took_s * part,
        )
    if cause:
        return Claim(
            cause.name, DATA, cause.cause, cause.fix, saving, evidence, lines, cause.changes_results, took_s=took_s
        )
    if trivial:
        return Claim(
            "row-by-row",
            DATA,
            "Training waits for input: the DataLoader fetches small rows one at a time and collates them.",
            "Index whole batches: `for rows in torch.randperm(n).split(batch_size): x = data[rows]`.",
            saving,
            [
                _waiting(loader),
                f"Each sample takes only {seconds(loader.own_s / samples)}, nearly all of it overhead.",
            ],
            [*loader.made_at("batch_size")[::-1], *loader.iterated_at()[:1], *lines],
            changes_results=True,
            took_s=took_s,
        )
    if loader.blocked_s > max(0.6 * loader.own_s, 0.3 * loader.work_s) and share > 0.5:
        faults = sum(each.used("major_faults", 0, each.run.wall_s) for each in loader.worker_tracks or [loader.track])
        evidence.append(f"For {seconds(loader.blocked_s)} of that work, it was neither on a core nor queued for one.")
        evidence += [f"{faults:,.0f} pages had to come from the disk."] * (faults > 100)
        cause_text = "Training waits for input: reading each sample waits for storage."
        fix = "Copy the data to a local SSD, or pack it into fewer files."
        return Claim("slow-storage", DATA, cause_text, fix, saving, evidence, lines, took_s=took_s)
    callee = main_callee(own) if own else "" if returned else main_callee(group)
    function = longest(own).call_site.users[-1].function.partition(".<locals>")[0] if own else ""
    subject = f"the call to {callee}" if callee else f"Python code in {function}" if function else "the dataset"
    return Claim(
        "slow-sample",
        DATA,
        f"Training waits for input: {subject} is slow to load or prepare each sample.",
        "Do it once and keep the result, if it is the same in every epoch; or do it on whole arrays.",
        saving,
        evidence,
        lines,
        took_s=took_s,
    )


def _slowest_transform(group: list[Activity]) -> tuple[str, float] | None:
    """Return the name and the share of a transform that takes most of this work, and does not crop or resize."""
    spent: Counter[str] = Counter()
    for activity in group:
        names = _TRANSFORM.findall(activity.call_site.call_path)
        spent[names[-1] if names else ""] += activity.host_s  # type: ignore[assignment]
    name, most = spent.most_common(1)[0]
    is_needed = re.search("Crop|Resize|Tensor|Normalize|Compose|Transform$", name) or not name
    return None if is_needed or most < 0.6 * spent.total() else (name, most / spent.total())


def _settings(loader: ProfiledLoader, workers: Workers) -> str:
    threads = f", with torch.set_num_threads({workers.threads}) to leave them a core each" * bool(workers.threads)
    return f"{loader.argument('num_workers')}={workers.number}{threads}"


def _too_few_workers(loader: ProfiledLoader, workers: Workers, saving: float) -> Claim:
    own = [each for each in loader.work if each.call_site.under_library]
    busy = loader.work_cpu_s / max(loader.own_s, 1e-9)
    cause = (
        "has too few workers" if loader.workers else "has no workers, so the training process loads every batch itself"
    )
    return Claim(
        "too-few-workers" if loader.workers else "no-workers",
        DATA,
        f"Training waits for input: the DataLoader {cause}.",
        f"Set {loader.argument('persistent_workers')}=True and {_settings(loader, workers)}.",
        saving,
        [
            _waiting(loader),
            f"The work is {busy:.0%} CPU, and {loader.track.run.cores:g} core(s) are there for it and the model.",
        ],
        [*loader.made_at()[:1], *hottest_lines(own)[:1], *loader.made_at()[1:]],
        changes_results=True,
        took_s=loader.own_s,
    )


def _needless_workers(loader: ProfiledLoader, steady_s: float) -> Claim | None:
    if not (loader.workers and loader.is_torch and loader.worker_tracks) or loader.work_s > 0.6 * steady_s:
        return None
    spent = loader.waited(*LOADER_KINDS)
    return Claim(
        "needless-workers",
        DATA,
        "Training waits for input: handing batches over from the workers costs more than making them.",
        f"Set {loader.argument('num_workers')}=0, or return fewer and smaller objects from each sample.",
        steady_s / loader.track.slowdown - 0.7 * loader.own_s,
        [
            _waiting(loader),
            f"The workers needed only {seconds(loader.work_s)} of the {seconds(spent)} that the loader took.",
        ],
        [*loader.made_at(), *loader.iterated_at()],
        changes_results=True,
        took_s=spent,
    )


def _pinned_workers(loader: ProfiledLoader) -> Claim | None:
    allowed = max((worker.facts.get("affinity", 0) for worker in loader.worker_tracks), default=0)
    usable = min(loader.workers, int(loader.track.run.cores))
    queued = sum(worker.used("queued_s", 0, loader.track.run.wall_s) for worker in loader.worker_tracks)
    cpu_s = loader.track.used_in_loop("cpu_s") + loader.work_cpu_s
    shared = 0 < allowed < usable and cpu_s < 0.8 * usable * loader.track.timeline.loop_s
    if not shared or queued < 0.25 * loader.work_s:
        return None
    now = loader.consumer_s + loader.wait_s
    return Claim(
        "pinned-workers",
        MACHINE,
        f"Training waits for input: the DataLoader's workers are pinned to {allowed} core(s).",
        "Remove the pinning, or call os.sched_setaffinity(0, range(os.cpu_count())) in worker_init_fn.",
        min(loader.wait_s, now - max(loader.consumer_s, cpu_s / loader.track.run.cores, loader.work_cpu_s / usable)),
        [_waiting(loader), f"They queued {seconds(queued)} for a core while others were idle."],
        [*loader.track.run.code.find(r"sched_setaffinity|cpu_affinity|OMP_PROC_BIND"), *loader.made_at()],
        took_s=loader.wait_s,
    )


def _slow_stage(loader: ProfiledLoader, steady_s: float) -> Iterator[Claim]:
    """Name the slowest stage of Stoker's own loader, which times its stages itself."""
    stages = [stage for stage in loader.stages if stage["name"] != labels.COMPILING_KERNELS]
    compiling_s = sum(stage["wall_s"] for stage in loader.stages if stage not in stages)
    steady_s = min(steady_s, loader.wait_s - compiling_s)  # the next run will not wait for that
    if steady_s < _WAIT_SHARE * loader.track.reference_s or not stages:
        return
    slowest = max(stages, key=lambda stage: stage["wall_s"])
    share, cores = slowest["wall_s"] / max(loader.work_s - compiling_s, slowest["wall_s"]), loader.track.run.cores
    if (
        re.match("read", slowest["name"])
        and min(slowest["wall_s"] - slowest["cpu_s"], loader.blocked_s) > slowest["wall_s"] / 2
    ):
        fix, removable = "Copy the data to a local disk, or raise workers so that reads overlap.", 0.9
    elif loader.workers < cores and not loader.is_tuned:
        fix, removable = f"Raise workers to {cores:.0f}.", 1 - max(loader.workers, 1) / cores
    else:
        fix, removable = "Do fixed steps once, store smaller images, or run on more cores.", 0.65
    lines: list[Location] = [*loader.made_at("workers"), *loader.iterated_at()]
    yield Claim(
        "slow-stage",
        DATA,
        f"Training waits for input: the loader's slowest stage is {slowest['name']}.",
        fix,
        min(steady_s, loader.saving_from_less_work(share * removable)),
        [_waiting(loader), f"That stage is {share:.0%} of the loader's work."],
        lines,
        took_s=share * loader.own_s,
    )
