"""`stoker tune` as a user runs it. Most scripts here sleep, so that a lever's gain does not depend on the machine."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from support import ROOT, TORCHRUN, python, read_json

TOY_LEVER = """
from stoker.tuning.lever import Edit, Lever, Proposal

class Toy(Lever):
    changes_results = __name__.endswith("lossy")

    def propose(self, evidence):
        yield Proposal(__name__.rpartition(".")[2], 0.5)

    def describe(self, value):
        return f"{value} <b>"

    def edits(self, value, evidence):
        return [Edit(f"Write `{value}`.", evidence.line("time.sleep"))]

    def environment(self, value):
        return {value.upper(): "1"}

LEVER = Toy()
"""
SLEEPS = """
import os, time, stoker
on = os.environ.__contains__
for step in range(40):
    if on("CRASHING") and step == 9:
        raise ValueError("this lever is bad")
    time.sleep(3600 if on("HANGING") and step == 9 else 1.5 if on("SECOND") and not step else 0)
    time.sleep(0.024 / (1 + 2 * on("FIRST")) / (1 + on("SECOND")) / (1 + on("LOSSY")) * (1 + 2 * on("WORSE")))
    stoker.step()
print("levers:", *(name for name in ("FIRST", "SECOND", "IDLE", "LOSSY") if on(name)))
"""
TOYS = "crashing", "first", "hanging", "idle", "lossy", "second", "worse"


@pytest.fixture(scope="module")
def with_toys(tmp_path_factory):
    """The environment of a Stoker to which levers were added, each by adding one file."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src/stoker", source / "stoker", ignore=shutil.ignore_patterns("*.nbc"))
    for name in TOYS:
        (source / f"stoker/tuning/levers/{name}.py").write_text(TOY_LEVER)
    return {"PYTHONPATH": str(source), "COLUMNS": "200"}


def tune(folder, code, *options, launcher=(), environment=None):
    (folder / "script.py").write_text(textwrap.dedent(code))
    command = ["--", sys.executable, *launcher] if launcher else []
    arguments = "-m", "stoker", "tune", "--out", "run", *options, *command, "script.py"
    done = python(*arguments, cwd=folder, env=os.environ | (environment or {}))
    if not done.returncode:
        done.result = read_json(folder / "run/tune.json")
        done.trials = {" + ".join(each["changes"]).replace(" <b>", ""): each for each in done.result["trials"]}
    return done


def only(*levers):
    return [word for name in levers for word in ("--lever", name)]


def processes_in(folder):
    return [each for each in psutil.process_iter(["cwd", "status"]) if each.info["cwd"] == str(folder)]


def test_the_winners_are_kept_and_failures_do_not_end_the_search(tmp_path, with_toys, browser):
    done = tune(tmp_path, SLEEPS, *only(*TOYS), "--steps", 100_000, environment=with_toys)
    assert done.returncode == 0, done.stderr
    trials = done.trials
    assert "started several times" in done.stderr.splitlines()[0]
    assert {name for name, each in trials.items() if each["kept"]} == {"first", "second", "second + first"}
    assert done.result["speedup"] == trials["second + first"]["speedup"] > trials["second"]["speedup"] > 1
    assert all(each["interval"][0] < each["speedup"] < each["interval"][1] for each in trials.values() if each["kept"])
    assert [trials[name]["objection"] for name in ("crashing", "hanging", "worse")] == ["crashed", "hung", "slower"]
    assert "ValueError: this lever is bad" in done.stdout
    assert "--change-results" in done.result["skipped"]["lossy"]
    assert trials["second"]["one_off_s"] >= 1
    assert f"breaks even at step {trials['second']['break_even_step']}" in done.stdout
    assert not processes_in(tmp_path)

    assert "stoker run --tuned run script.py" in done.stdout
    run = python("-m", "stoker", "run", "--tuned", "run", "script.py", cwd=tmp_path, env=os.environ | with_toys)
    assert run.stdout == "levers: FIRST SECOND\n"

    page = browser.new_page()
    page.goto((tmp_path / "run/report.html").as_uri())
    assert f"{done.result['speedup']:.2f}x as fast" in page.inner_text("h1")
    assert page.locator("#tuning tbody tr").count() == len(trials)
    assert "first <b>" in page.inner_text("#tuning table")
    assert "script.py:7" in page.inner_text("#tuning .finding")


def test_a_cost_that_the_run_cannot_repay_is_not_kept(tmp_path, with_toys):
    done = tune(tmp_path, SLEEPS, *only("second"), environment=with_toys)
    assert (done.result["total_steps"], done.result["levers"], done.result["speedup"]) == (40, {}, 1)
    assert "too short to repay" in done.stdout


def test_the_budget_ends_a_search_with_what_it_has(tmp_path, with_toys):
    done = tune(tmp_path, SLEEPS, *only("hanging", "idle"), "--budget", 7, environment=with_toys)
    assert "The budget ran out." in done.stdout
    assert (done.trials["hanging"]["objection"], list(done.result["skipped"])) == ("unfinished", ["idle"])
    assert not processes_in(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_trial_outlives_the_search(tmp_path, with_toys, number):
    (tmp_path / "script.py").write_text(SLEEPS)
    (scratch := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-m", "stoker", "tune", "--out", "run", "--lever", "hanging", "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | with_toys | {"TMPDIR": str(scratch)}) as search:
        while not (tmp_path / "run/trials/3.log").exists() or len(processes_in(tmp_path)) < 3:
            assert search.poll() is None
            time.sleep(0.05)
        search.send_signal(number)
    end = time.monotonic() + 20
    while processes_in(tmp_path) and time.monotonic() < end:
        time.sleep(0.05)
    assert not processes_in(tmp_path)
    if number == signal.SIGTERM:
        assert read_json(tmp_path / "run/tune.json")["stopped_by"] == "It was interrupted."
    assert not list(scratch.glob("stoker-*"))


def test_a_script_that_cannot_run_twice_at_once_is_run_in_sequence(tmp_path, with_toys):
    locks = "import fcntl; fcntl.flock(lock := open('/dev/zero'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    done = tune(tmp_path, locks + SLEEPS, *only("first"), environment=with_toys)
    assert (done.result["in_turns"], list(done.result["levers"])) == (False, ["first"])


def test_an_error_that_cuts_the_first_run_short_is_reported(tmp_path):
    done = tune(tmp_path, "import stoker\nfor n in range(99):\n    stoker.step()\n    1 / (30 - n)")
    assert "ZeroDivisionError" in done.stdout


@pytest.mark.parametrize(
    ("code", "options", "said"),
    [
        ("raise KeyError('no such split')", [], "failed before its first step: KeyError: 'no such split'"),
        ("print('done')", [], "made 0 steps, and tuning needs 4. If it trains, mark its steps"),
        ("pass", ["--lever", "magic"], "no lever called magic. The levers are allocator, "),
        ("pass", ["--writable", "nowhere"], "--writable nowhere does not exist"),
        ("import time; time.sleep(60)", ["--budget", 1], "Raise --budget"),
    ],
)
def test_what_cannot_be_tuned_is_explained(tmp_path, code, options, said):
    done = tune(tmp_path, code, *options)
    assert done.returncode == 1
    assert said in done.stderr


TRAINS = """
import time, torch

class Samples(torch.utils.data.Dataset):
    calls = 0

    def __len__(self):
        return 4 * {steps}

    def __getitem__(self, index):
        time.sleep(0.01)
        self.calls += 1
        return torch.full([4], {value} / 100)

loader = torch.utils.data.DataLoader(Samples(), 4)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
try:
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    print("finished")
finally:
    print("saving")
    torch.save(model.state_dict(), "model.pt")
"""


@pytest.mark.slow
def test_workers_are_found_for_a_slow_dataset_and_the_checkpoint_is_untouched(tmp_path):
    (tmp_path / "model.pt").write_text("a week of training")
    done = tune(tmp_path, TRAINS.format(steps=90, value="index"), *only("loader"))
    assert done.result["levers"]["loader"]["workers"] > 1
    assert done.result["total_steps"] == 90
    assert {each["results"] for each in done.result["trials"]} == {"exact"}
    assert "DataLoader(Samples(), 4)" in done.result["edits"][0]["location"]["source"]
    assert (tmp_path / "model.pt").read_text() == "a week of training"
    assert not any("saving" in log.read_text() for log in (tmp_path / "run/trials").iterdir())


@pytest.mark.slow
def test_workers_that_would_change_the_samples_are_not_kept(tmp_path):
    done = tune(tmp_path, TRAINS.format(steps=30, value="self.calls"), *only("loader"))
    with_workers = done.result["trials"][1]
    assert (with_workers["changes_results"], with_workers["kept"]) == (True, False)
    assert not done.result["levers"].get("loader", {}).get("workers")
    assert not (tmp_path / "model.pt").exists()


@pytest.mark.slow
def test_ranks_are_stopped_together(tmp_path, with_toys):
    code = SLEEPS.replace("range(40)", "range(10**6)")
    done = tune(tmp_path, code, *only("worse"), launcher=TORCHRUN, environment=with_toys)
    assert (done.result["in_turns"], done.trials["worse"]["objection"]) == (False, "slower")
    assert not processes_in(tmp_path)
