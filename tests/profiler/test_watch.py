"""`stoker watch` follows a run through its folder alone."""

import io
import random
import shutil
import subprocess
import sys

import pytest
import records
from rich.console import Console
from support import ROOT

from stoker.record.reader import RecordReader, read_record
from stoker.report.live import follower, view

HUNG = ROOT / "tests/stored/v1/hung"


def test_a_run_is_followed_from_before_it_begins_until_it_ends(tmp_path):
    code = """
import select, sys, time, stoker
with stoker.profile("run"):
    while not select.select([sys.stdin], [], [], 0)[0]:
        time.sleep(0.01)
        stoker.step()
"""
    (tmp_path / "script.py").write_text(code)
    options = {"cwd": tmp_path, "text": True}
    command = [sys.executable, "-m", "stoker", "watch", "run", "--wait", "100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as watch:
        assert watch.stdout.readline() == "Waiting for a run to begin in run.\n"
        with subprocess.Popen([sys.executable, "script.py"], stdin=subprocess.PIPE, **options):
            seen = ""
            while not ("time.sleep(0.01)" in seen and "steps/s" in seen) and (line := watch.stdout.readline()):
                seen += line
        rest = watch.stdout.read()
    assert watch.returncode == 0
    assert "Finding: Saves" in seen
    assert "The run has ended.\n" in rest
    assert "\x1b" not in seen + rest


def test_a_finished_run_ends_it_at_once(command):
    shutil.copytree(ROOT / "tests/stored/v1/run", "run")
    assert "The run has ended." in command("watch", "run")


def test_a_killed_run_ends_it_with_where_it_hung(command, monkeypatch):
    monitor = shutil.copytree(HUNG, "run") + "/record/monitor.jsonl"
    with open(monitor, "r+") as file:
        file.truncate(file.read().index('{"type":"signal"') + 9)
    monkeypatch.setattr(follower, "SILENCE_S", 0.2)
    printed = command("watch", "run")
    assert printed.count("The script is waiting for a lock at script.py:17.") == 2  # as it lasts, and in the summary
    assert "it was killed" in printed


def test_no_run(command, tmp_path):
    assert "No run has begun in nowhere within 0 s" in command("watch", "nowhere", "--wait", 0, status=1)
    (tmp_path / "file").touch()
    assert "file is a file" in command("watch", "file", status=1)


@pytest.mark.parametrize("seed", range(3))
def test_reading_in_pieces_gives_the_whole_record(tmp_path, seed):
    draw, folder = random.Random(seed), tmp_path / "record"
    shutil.copytree(HUNG / "record/stacks", folder / "stacks")
    left = {folder / path.name: path.read_bytes() for path in (HUNG / "record").glob("*.jsonl")}
    reader, following = RecordReader(tmp_path), follower.Follower(tmp_path)
    while left := {path: text for path, text in left.items() if text}:
        path = draw.choice(sorted(left))
        size = draw.choice([draw.randrange(1, 200), draw.randrange(1, 9000), max(1, left[path].index(b"\n"))])
        with path.open("ab") as file:
            file.write(left[path][:size])
        left[path] = left[path][size:]
        reader.read()
        Console(file=io.StringIO()).print(view.screen(following.status(), tmp_path, 80))
    assert reader.record() == read_record(HUNG)
    assert following.status().state == follower.ENDED


def test_a_resumed_run_is_read_anew(tmp_path):
    reader = RecordReader(tmp_path)
    for source in (HUNG, ROOT / "tests/stored/v1/run"):
        shutil.rmtree(tmp_path / "record", ignore_errors=True)
        shutil.copytree(source / "record", tmp_path / "record")
        reader.read()
        assert reader.record() == read_record(source)


def test_many_ranks_fit_one_screen_with_the_slow_one_among_them(tmp_path):
    ranks = [records.Process("work()", pid=number, rank=number, world_size=40) for number in range(40)]
    for process in ranks:
        for _ in range(30):
            is_slow = process.pid == 33
            process.run("forward", 0.1 if is_slow else 0.02, at="work()")
            process.run("communication", 0.001 if is_slow else 0.081)
            process.end_step()
    status = follower.Follower(records.write(tmp_path, *ranks, command=["[bold]\x1b[2J"])).status()
    console = Console(file=io.StringIO(), width=80)
    console.print(view.screen(status, tmp_path.relative_to(tmp_path.parent), 80))
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= 24
    assert lines[0].endswith(r"'[bold]\x1b[2J'")
    assert lines[1] == "0:00:03  step 30  9.9 steps/s"
    assert ["33", "30", "9.9", "-", "99%", "1%"] in [line.split() for line in lines]
