"""Check `stoker tune`: does a whole run gain what it reported, and does it leave a tuned script alone?

    python benchmarks/exam/tuning.py [--rounds N] [--keep FOLDER] SCRIPT ARGS...
    python benchmarks/exam/tuning.py --already-tuned 20

Whole runs alternate, with and without the levers. Their loop is the time from the third update to the last, with any
evaluation and saving in between.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TIMER = """
import atexit, os, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook
updates, sys.argv = [], sys.argv[1:]
register_optimizer_step_post_hook(lambda *_: updates.append(time.perf_counter()))
atexit.register(lambda: print("\\n", (updates[-1] - updates[2]) / (len(updates) - 3)))
sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Its batches come from a DataLoader and its activations are large, so the profile still suggests levers.
TUNED = """
import ctypes, torch
from torch import nn
from stoker.torch import DataLoader
ctypes.CDLL(None).mallopt(-1, 2**31 - 1), ctypes.CDLL(None).mallopt(-4, 0)
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(16 * 49, 10))
model = model.to(memory_format=torch.channels_last)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
loader = DataLoader(torch.utils.data.TensorDataset(torch.randn(3200, 3, 32, 32), torch.randint(10, [3200])), 32, True)
for epoch in range(30):
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
"""


def output(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout


def tuned(run, command):
    if not run.exists():
        output("-m", "stoker", "tune", "--out", run, *command)
    return json.loads((run / "tune.json").read_text())


def timed(*arguments):
    began = time.perf_counter()
    return float(output(*arguments).split()[-1]), time.perf_counter() - began


def compare_whole_runs(folder, command, rounds):
    result, timer = tuned(folder / "run", command), folder / "timer.py"
    timer.write_text(TIMER)
    kept = next((" + ".join(each["changes"]) for each in result["trials"] if each["chosen"]), "nothing")
    sides = [timer, *command], ["-m", "stoker", "run", "--tuned", folder / "run", timer, *command]
    pairs = [[timed(*side) for side in sides] for _ in range(rounds * bool(result["levers"]))]
    gains = [f"{statistics.median(old[n] / new[n] for old, new in pairs):.2f}x" if pairs else "" for n in (0, 1)]
    print(f"| {command[0]} | {kept} | reported {result['speedup']:.2f}x | loop {gains[0]} | wall {gains[1]} |")


def count_false_gains(folder, runs):
    (script := folder / "tuned.py").write_text(TUNED)
    results = [tuned(folder / f"run{number}", [script]) for number in range(runs)]
    trials, nothing = sum(len(each["trials"]) for each in results), sum(not each["levers"] for each in results)
    print(f"It kept nothing in {nothing} of {runs} runs, which tried {trials} levers in all.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="pairs of whole runs")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the run folders, or to find them")
    parser.add_argument("--already-tuned", type=int, metavar="RUNS")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        if options.already_tuned:
            count_false_gains(folder, options.already_tuned)
        else:
            compare_whole_runs(folder, options.command, options.rounds)
