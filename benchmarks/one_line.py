"""The drop-in against torch's DataLoader at its best setting, on datasets as people write them.

python benchmarks/one_line.py --photos CLASS_FOLDERS [ROW ...]

Only the import differs. Each row has a process of its own, in which the loaders take turns at whole epochs. torch's
setting is the fastest in a trial, unless --workers gives it. CPU time includes the workers'. In the short job, every
figure comes from a fresh process, and includes all imports after torchvision's, and the end of the workers.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from measure import family
from workers import loader_class, shown

import stoker
from stoker.host.cores import available_cores

# For each row: its function in usual_datasets.py, and the samples of an epoch.
DATA = {
    "csv": ("csv", 2000),
    "csv-no-workers": ("csv", 1000),
    "subclass": ("subclass", 2000),
    "hugging-face": ("hugging_face", 2000),
    "processor": ("processor", 1000),
    "timm": ("timm", 1000),
    "simclr": ("simclr", 500),
    "albumentations": ("albumentations", 2000),
    "decode-image": ("decode_image", 2000),
    "voc": ("voc", 400),
    "coco": ("coco", 400),
    "albumentations-masks": ("albumentations_masks", 500),
    "cifar-subclass": ("cifar_subclass", 10_000),
    "array-images": ("array_images", 10_000),
    "text": ("text", 20_000),
    "rows": ("rows", 100_000),
    "array-rows": ("array_rows", 100_000),
    "short-job": ("csv", 250),
}
TINY = ["text", "rows", "array-rows"]
ROWS, WITHOUT_PHOTOS = list(DATA), ["cifar-subclass", "array-images", *TINY]
OFFLINE = {"NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1"}


def with_workers(count):
    return {"num_workers": count, "persistent_workers": True} if count else {"num_workers": 0}


def cpu_seconds():
    """Includes the workers that have ended."""
    return time.process_time() + sum(os.times()[2:4]) + sum(sum(each.cpu_times()[:4]) for each in family()[1:])


def timed(loader):
    cpu, began = cpu_seconds(), time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began, cpu_seconds() - cpu


def warmed(name, arguments, setting):
    """A loader that has given a batch, and whose workers have come to rest."""
    loader = loader_class(name)(**arguments, shuffle=True, **setting)
    next(iter(loader))
    before = -1.0
    while (now := cpu_seconds()) - before > 0.02:
        before = now
        time.sleep(0.1)
    return loader


def best_of_torch(arguments, counts):
    """Persistent workers are never slower than others, so only the number is tried."""
    if len(counts) == 1:
        return with_workers(counts[0])
    return min(map(with_workers, counts), key=lambda setting: timed(warmed("torch", arguments, setting))[0])


def print_rows(title, count, runs):
    """`runs` has the settings and the rounds of each loader, with torch's first."""
    (theirs, their_rounds), *ours = runs
    for setting, rounds in ours:
        seconds, cpu = ([statistics.median(r[n] for r in each) for each in (rounds, their_rounds)] for n in (0, 1))
        # Round by round, since a shared machine's speed drifts.
        lead = statistics.median(other[0] / own[0] for own, other in zip(rounds, their_rounds, strict=True))
        figures = [f"{count / each:,.0f}" for each in seconds] + [f"{each / count * 1e6:,.1f}" for each in cpu]
        print(f"| {title} | {shown(setting)} | {shown(theirs)} | {' | '.join(figures)} | {lead:.2f}x |", flush=True)


def run_epochs(row, options, scratch):
    import usual_datasets

    make, count = getattr(usual_datasets, DATA[row][0]), options.samples or DATA[row][1]
    arguments, cores = make(options.photos, count, scratch), available_cores()
    if row == "csv-no-workers":
        best = with_workers(0)
        settings = [best]
    elif row in TINY:  # no setting of ours may lose here
        best = best_of_torch(arguments, options.workers or [0, cores, 2 * cores])
        settings = [with_workers(0), with_workers(cores), {}]
    else:
        trial = make(options.photos, min(count, 4 * arguments["batch_size"] * cores), scratch)
        best = best_of_torch(trial, options.workers or [cores, 2 * cores])
        settings = [best, {}]
    entries = [("torch", best), *(("stoker", setting) for setting in settings)]
    loaders = [(warmed(name, arguments, setting), []) for name, setting in entries]
    for turn in range(options.rounds):
        for loader, rounds in loaders[:: -1 if turn % 2 else 1]:
            rounds.append(timed(loader))
    print_rows(make.__doc__, count, [(entry[1], each[1]) for entry, each in zip(entries, loaders, strict=True)])
    if options.explain:
        print(*(loader.explain() for loader, _ in loaders[1:]), sep="\n\n", file=sys.stderr)


def job_here(name, setting, photos, count, scratch):
    import usual_datasets

    arguments = usual_datasets.csv(photos, count, scratch)
    began, cpu = time.perf_counter(), cpu_seconds()
    loader = loader_class(name)(**arguments, shuffle=True, **setting)
    for _ in range(2):
        for _ in loader:
            pass
    del loader  # which ends persistent workers, as the others have ended
    return time.perf_counter() - began, cpu_seconds() - cpu


def run_short_job(options, scratch):
    count, best = options.samples or DATA["short-job"][1], with_workers((options.workers or [available_cores()])[0])
    entries = [("torch", best, []), ("stoker", best, []), ("stoker", {}, []), ("torch", {}, [])]
    # pip has compiled torch's modules, but not those of an editable install.
    compileall.compile_dir(os.path.dirname(stoker.__file__), quiet=2)
    for turn in range(options.rounds):
        for name, setting, rounds in entries[:: -1 if turn % 2 else 1]:
            command = [sys.executable, __file__, "--job", json.dumps([name, setting, options.photos, count, scratch])]
            rounds.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
    for runs in (entries[:3], entries[:1:-1]):  # against torch's best, and with only the import changed
        print_rows(f"Short job: 2 epochs of {count}, own class", 2 * count, [entry[1:] for entry in runs])


def compare(rows, rounds, photos, flags=()):
    """Print the table, and return whether every row ran."""
    print(f"\nThe drop-in against torch's loader, median of {rounds} rounds.\n")
    print("| Dataset | Workers | torch's workers | Samples/s | torch | CPU µs a sample | torch | Lead |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: | ---: |", flush=True)
    command = [sys.executable, __file__, "--here", f"--rounds={rounds}", f"--photos={photos}", *flags, "--"]
    return not sum(subprocess.run([*command, row], env=os.environ | OFFLINE).returncode != 0 for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; default: all")
    parser.add_argument("--photos", help="a folder with one subfolder of JPEGs for each class")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=0, help="in an epoch; default: a few seconds' worth")
    parser.add_argument("--workers", type=int, action="append", help="a number to try for torch; may be repeated")
    parser.add_argument("--explain", action="store_true", help="also print the drop-in's explain()")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    rows = options.rows or ROWS
    if options.job:
        print(json.dumps(job_here(*json.loads(options.job))))
    elif unknown := set(rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    elif not options.photos and set(rows) - set(WITHOUT_PHOTOS):
        parser.error("give --photos")
    elif options.here:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["STOKER_CACHE"] = scratch  # without an earlier run's seek index
            run_short_job(options, scratch) if rows == ["short-job"] else run_epochs(rows[0], options, scratch)
    else:
        flags = [f"--samples={options.samples}", *(f"--workers={count}" for count in options.workers or ())]
        sys.exit(not compare(rows, options.rounds, options.photos, flags + ["--explain"] * options.explain))


if __name__ == "__main__":
    main()
