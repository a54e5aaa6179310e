"""Give the exam to train-doctor and TraceML. They name no line, so they are scored on the kind of cause.

python benchmarks/exam/rivals.py [NAME ...]
"""

import ast
import json
import os
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from run import HERE, command_for

# The phase of cases.toml that each of their answers points to.
PHASES = {
    "dataloader_workers": ["input"],
    "dataloader_bound": ["input"],
    "cpu_bound_preprocessing": ["input"],
    "checkpoint_in_hot_loop": ["checkpoint"],
    "logging_in_hot_loop": ["other"],
    "ddp_accumulation_without_no_sync": ["straggler"],
    "small_batch": ["model"],
    "INPUT_BOUND": ["input"],
    "COMPUTE_BOUND": ["model"],
    "RESIDUAL_HEAVY": ["other", "checkpoint", "evaluation"],
}


def run(arguments, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "text": True}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # Its own process group, so that the time-out ends what it has started too.
    with subprocess.Popen(arguments, start_new_session=True, **options) as rival:
        try:
            return rival.communicate(timeout=120)[0]
        except subprocess.TimeoutExpired:
            os.killpg(rival.pid, signal.SIGKILL)
            print(f"{arguments[0]} timed out", file=sys.stderr)
            return ""


def train_doctor(script, case, folder):
    run(["train-doctor", "profile", "--", *command_for(script, case)], folder)
    findings = json.loads(run(["train-doctor", "diagnose", "--json"], folder) or "{}").get("findings")
    return findings[0]["id"] if findings else "none"


def with_step_marks(source):
    """TraceML's documented edit for a plain loop: `trace_step` around the body that trains."""
    tree = ast.parse(source)
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For)]
    training = [loop for loop in loops if any(call in ast.unparse(loop) for call in (".backward(", "train_step("))]
    if not training:
        return source
    name = next((name for name in ("model", "net") if f"{name} = " in source), "torch.nn.Identity()")
    [marked] = ast.parse(f"with traceml.trace_step({name}): pass").body
    marked.body, training[-1].body = training[-1].body, [marked]
    return f"import traceml_ai as traceml\ntraceml.init(mode='auto')\n{ast.unparse(tree)}"


def traceml(script, case, folder):
    Path(folder, "marked.py").write_text(with_step_marks(script.read_text()))
    run(["traceml", "run", "marked.py", f"--nproc-per-node={case.get('ranks', 1)}"], folder)
    summary = next(Path(folder).glob("logs/*/final_summary.json"), None)
    return json.loads(summary.read_text())["primary_diagnosis"]["kind"] if summary else "none"


def main(names):
    cases = tomllib.loads((HERE / "cases.toml").read_text())
    scripts = [each for each in sorted(HERE.absolute().glob("*/*.py")) if each.stem in (names or [each.stem])]
    right = {train_doctor: 0, traceml: 0}
    print("| Script | Phase | train-doctor | TraceML |\n| --- | --- | --- | --- |")
    for script in scripts:
        case, answers = cases.get(script.stem, {"phase": "healthy"}), []
        for rival in right:
            with tempfile.TemporaryDirectory() as folder:
                answers.append(answer := rival(script, case, folder))
            right[rival] += case["phase"] in (["straggler"] if "STRAGGLER" in answer else PHASES.get(answer, []))
        print(f"| {script.stem} | {case['phase']} | {' | '.join(answers)} |", flush=True)
    slow = sum(script.stem in cases for script in scripts)
    print(*(f"\n{rival.__name__}: the right phase in {count} of {slow}" for rival, count in right.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
