"""Check `stoker tune`: does a whole run gain what it reported, and does it leave a tuned script alone?

    python benchmarks/exam/tuning.py [--keep FOLDER] SCRIPT ARGS...
    python benchmarks/exam/tuning.py --already-tuned 20

Two whole runs, with and without the levers, take turns of a fifth of a second, since a shared machine's speed drifts
from one run to the next. Their loop is from the third update to the last, with any evaluation and saving in between.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TIMER = """
import os, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook
log, sys.argv = open(sys.argv[1], "w", buffering=1), sys.argv[2:]
register_optimizer_step_post_hook(lambda *_: print(time.monotonic(), file=log))
sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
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


class WholeRun:
    """A run that goes on only during its turns."""

    def __init__(self, launcher, log, command):
        self.log, self.turns = log, []
        log.write_text("")
        arguments = [sys.executable, *launcher, log.with_name("timer.py"), log, *command]
        quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        self.process = subprocess.Popen(arguments, start_new_session=True, **quiet)
        os.killpg(self.process.pid, signal.SIGSTOP)

    def take_turn(self):
        began = time.monotonic()
        os.killpg(self.process.pid, signal.SIGCONT)
        try:
            if self.process.wait(0.2):
                sys.exit(f"{self.process.args} failed")
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGSTOP)
        self.turns.append((began, time.monotonic()))

    def updates(self):
        return list(map(float, self.log.read_text().split()))

    def seconds(self, start=0, end=math.inf):
        return sum(max(0, min(last, end) - max(first, start)) for first, last in self.turns)

    def update_s(self):
        updates = self.updates()
        return self.seconds(updates[2], updates[-1]) / (len(updates) - 3)


def compare_whole_runs(folder, command):
    result = tuned(folder / "run", command)
    if not result["levers"]:
        print(f"| {command[0]} | nothing |")
        return
    (folder / "timer.py").write_text(TIMER)
    old = WholeRun([], folder / "plain.txt", command)
    new = WholeRun(["-m", "stoker", "run", "--tuned", folder / "run"], folder / "tuned.txt", command)
    while running := [each for each in (old, new) if each.process.returncode is None]:
        min(running, key=lambda each: (len(each.updates()), len(each.turns))).take_turn()
    kept = next(" + ".join(each["changes"]) for each in result["trials"] if each["chosen"])
    loop, wall = old.update_s() / new.update_s(), old.seconds() / new.seconds()
    print(f"| {command[0]} | {kept} | reported {result['speedup']:.2f}x | loop {loop:.2f}x | wall {wall:.2f}x |")


def count_false_gains(folder, runs):
    (script := folder / "tuned.py").write_text(TUNED)
    results = [tuned(folder / f"run{number}", [script]) for number in range(runs)]
    trials, nothing = sum(len(each["trials"]) for each in results), sum(not each["levers"] for each in results)
    print(f"It kept nothing in {nothing} of {runs} runs, which tried {trials} levers in all.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the run folders, or to find them")
    parser.add_argument("--already-tuned", type=int, metavar="RUNS")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        if options.already_tuned:
            count_false_gains(folder, options.already_tuned)
        else:
            compare_whole_runs(folder, options.command)
