"""Score the profiler: does its first finding name the cause, the line and the saving?

    python benchmarks/exam/run.py [--gpu] [--rounds N] [--keep FOLDER] [NAME ...]

The measured saving is the slow script's wall time less its fixed twin's, both without a profiler.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

HERE = Path(__file__).parent


def command_for(script, case):
    if ranks := case.get("ranks"):
        meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting, str(script)]
    return [sys.executable, str(script)]


def timed(command, folder):
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start


def profile(script, case, folder):
    out = Path(folder, script.stem)
    timed([sys.executable, "-m", "stoker", "profile", "--out", str(out), "--", *command_for(script, case)], folder)
    return json.loads((out / "report.json").read_text())["findings"]


def measured_saving(script, case, folder, rounds):
    text, twin = script.read_text(), Path(folder, f"fixed_{script.name}")
    for old, new in case["edits"]:
        if old not in text:
            sys.exit(f"{script.name} does not hold {old!r}")
        text = text.replace(old, new)
    twin.write_text(text)
    times = [[timed(command_for(each, case), folder) for each in (script, twin)] for _ in range(rounds)]
    return statistics.median(slow - fixed for slow, fixed in times)


def score(script, case, folder, rounds):
    saving = measured_saving(script, case, folder, rounds)
    first = next(iter(profile(script, case, folder)), {"name": "none", "locations": [], "saving_s": 0})
    at_fault = [any(text.strip() in place["source"] for text in case["lines"]) for place in first["locations"]]
    return {
        "cause": first["name"] in case["causes"],
        "line": at_fault[:1] == [True],
        "any line": any(at_fault),
        "error": abs(first["saving_s"] - saving) / max(saving, 1e-9),
        "row": f"{first['name']} | {first['saving_s']:.1f} | {saving:.1f}",
    }


def summarise(title, scores):
    if scores:
        counts = (f"{key} {sum(each[key] for each in scores)}" for key in ("cause", "line", "any line"))
        error = statistics.median(each["error"] for each in scores)
        print(f"{title}, of {len(scores)}: {', '.join(counts)}; median error of the saving {error:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the scripts to run; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of runs that measure each saving")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the run folders")
    parser.add_argument("--gpu", action="store_true", help="take the scripts that need a GPU")
    options = parser.parse_args()
    home = HERE / "gpu" if options.gpu else HERE
    cases = tomllib.loads((home / "cases.toml").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(exist_ok=True)
        print(
            "| Script | Finding | Predicted, s | Measured, s | Cause | First line | Any line |\n" + "| --- " * 7 + "|"
        )
        scores = {}
        for name in (name for name in cases if name in (options.names or cases)):
            result = scores[name] = score(home / "slow" / f"{name}.py", cases[name], folder, options.rounds)
            marks = " | ".join("yes" if result[key] else "NO" for key in ("cause", "line", "any line"))
            print(f"| {name} | {result['row']} | {marks} |", flush=True)
        print()
        summarise("All slow scripts", list(scores.values()))
        summarise("Written after the rules", [each for name, each in scores.items() if cases[name].get("held_out")])
        for script in sorted(home.glob("healthy/*.py")):
            if script.stem in (options.names or [script.stem]):
                findings = [finding["name"] for finding in profile(script, {}, folder)]
                print(f"Healthy {script.stem}: {', '.join(findings) or 'no findings'}", flush=True)


if __name__ == "__main__":
    main()
