"""Run Stoker and its peers on the same data, in turn, and print medians and ratios.

python benchmarks/run.py --photos CLASS_FOLDERS --cifar CIFAR10_BINARY_FOLDER
"""

import argparse
import json
import os
import pkgutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import footprint
import one_line
import remote
import scaling
import targets
import tokens
import workers

from stoker.host.cores import available_cores

ON_PHOTOS, ON_CIFAR = ["photos", "decoded", "augmented"], ["small", "enlarged", "whitened"]
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": "", "AWS_EC2_METADATA_DISABLED": "true"}


def measure(work, recipe, folder, options):
    """The figures of one run in a fresh process, or the reason why there are none."""
    arguments = [work, recipe, folder, str(options.workers), str(options.seconds)]
    command = [sys.executable, Path(__file__).with_name("measure.py"), *arguments]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | QUIET | {"STOKER_CACHE": cache}
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=environment, timeout=120 + options.seconds
            )
        except subprocess.TimeoutExpired:
            return "it gave no result in two minutes"
    if done.returncode:
        return (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
    return json.loads(done.stdout.splitlines()[-1])


def compare(name, folder, options):
    work = pkgutil.resolve_name(name)
    recipes = [r for r in work.RECIPES if not options.only or r.__name__ in ("stoker", *options.only)]
    runs, problems = {recipe: [] for recipe in recipes}, {}
    for turn in range(options.rounds):
        for recipe in recipes[:: -1 if turn % 2 else 1]:
            if recipe not in problems:
                print(f"{name}, round {turn + 1}: {recipe.__name__}", file=sys.stderr)
                result = measure(name, recipe.__name__, folder, options)
                if isinstance(result, str):
                    problems[recipe] = result
                else:
                    runs[recipe].append(result)
    print(f"\n{work.__doc__.splitlines()[0]}\n{options.workers} workers, median of {options.rounds} rounds.\n")
    if recipes[0] not in problems:
        print_table({recipe.__doc__: results for recipe, results in runs.items() if recipe not in problems})
    for recipe, problem in problems.items():
        print(f"\nNot run: {recipe.__doc__}: {problem}")
    return recipes[0] not in problems


def print_table(runs):
    print("| Loader | Images/s | Range | Images per CPU-second | Peak memory, MB | Stoker's lead |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for title, results in runs.items():
        rate, per_cpu, memory = (statistics.median(r[key] for r in results) for key in ("rate", "per_cpu", "memory"))
        rates = [result["rate"] for result in results]
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        # Round by round, since a shared machine's speed drifts.
        lead = statistics.median(ours["rate"] / theirs for ours, theirs in zip(runs["Stoker"], rates, strict=True))
        print(f"| {title} | {rate:,.0f} | {spread} | {per_cpu:,.0f} | {memory / 1e6:,.0f} | {lead:.2f}x |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", help="a folder with one subfolder of JPEGs for each class")
    parser.add_argument("--cifar", help="a folder of CIFAR-10's binary batches")
    every_row = ON_PHOTOS + ON_CIFAR + workers.ROWS + one_line.ROWS + remote.ROWS + [footprint.ROW, scaling.ROW]
    every_row += tokens.ROWS + targets.ROWS
    parser.add_argument("--coco", help="a folder with COCO's val2017 and its annotations")
    parser.add_argument("--text", help="a folder of JSON Lines and text files; default: Python's own source")
    parser.add_argument("--work", nargs="+", choices=every_row, help="default: all")
    parser.add_argument("--only", nargs="+", metavar="RECIPE", help="the peers to run; default: all")
    parser.add_argument("--workers", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="timed in each run")
    options = parser.parse_args()
    os.environ["STOKER_COMPILE"] = "wait"  # or a run could be timed while a library stands in for a kernel
    folders = dict.fromkeys(ON_PHOTOS, options.photos) | dict.fromkeys(ON_CIFAR, options.cifar)
    folders |= dict.fromkeys(targets.ROWS, options.coco and targets.prepared(options.coco))
    chosen = {name: folder for name, folder in folders.items() if folder and name in (options.work or folders)}
    rows = [row for row in workers.ROWS if row in (options.work or workers.ROWS)]  # these make their own data
    possible = one_line.ROWS if options.photos else one_line.WITHOUT_PHOTOS
    usual = [row for row in possible if row in (options.work or possible)]
    on_s3 = [row for row in remote.ROWS if options.photos and row in (options.work or remote.ROWS)]
    starts = options.photos and footprint.ROW in (options.work or [footprint.ROW])
    scales = options.photos and scaling.ROW in (options.work or [scaling.ROW])
    on_tokens = [row for row in tokens.ROWS if row in (options.work or tokens.ROWS)]
    if not (on_tokens or chosen or rows or usual or on_s3 or scales or starts) or options.rounds < 1:
        parser.error("give --photos, --cifar or both, and at least one round")
    succeeded = [compare(name, folder, options) for name, folder in chosen.items()]
    if scales:
        succeeded.append(scaling.compare(options.photos))
    if rows:
        workers.compare(rows, options.rounds)
    if on_tokens:
        tokens.compare(on_tokens, options.rounds, options.text)
    if starts:
        footprint.compare(options.photos, options.rounds)
    if on_s3:
        remote.compare(on_s3, options.rounds, options.photos)
    if usual:
        succeeded.append(one_line.compare(usual, options.rounds, options.photos))
    sys.exit(0 if all(succeeded) else 1)


if __name__ == "__main__":
    main()
