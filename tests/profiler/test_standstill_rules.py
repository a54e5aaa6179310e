"""Who is said to wait for whom, on records made by hand: many ranks, other machines, NCCL, long validation."""

import json

import pytest
import records
from support import blamed

from stoker.report.files import summary_of

SOURCE = "\n".join(f"line_{number}()" for number in range(1, 30))


def rank(number, line, inside=None, entered=10, size=2, steps=10, waits_in="", members=None, **fields):
    """The snapshot of a rank that stands on a line, perhaps `inside` a collective."""
    frames = [[records.SCRIPT, line, "<module>", True, f"line_{line}()"]]
    latest = {"name": inside or "all_reduce", "group": "0", "peer": None, "site": [inside, records.SCRIPT, line]}
    collectives = {
        "groups": {"0": {"ranks": members or list(range(size)), "entered": entered}},
        "sites": [],
        "latest": latest | fields.pop("latest", {}),
        "inside": bool(inside),
        "failed_at": None,
    }
    return {
        "host": f"node{number}",
        "pid": 1,
        "role": "rank",
        "rank": number,
        "world_size": size,
        "owner": None,
        "at": 1.0,
        "moved": 1.0,
        "steps": steps,
        "step_s": 0.1,
        "label": "other",
        "entered": {"0": entered},
        "threads": [{"name": "MainThread", "id": 1, "frames": frames, "waits_in": waits_in}],
        "collectives": collectives,
        "native": True,
        "state": "alive",
        "is_lost": False,
        "busy": False,
    } | fields


def killed_after(folder, seconds, *states, then=(), **fields):
    """The report of a run that made ten steps in a second, stood still, and was killed unless `then` says otherwise."""
    process = records.Process(SOURCE)
    for _ in range(10):
        process.run("forward", 0.1)
        process.end_step()
    monitor = records.write(folder, process) / "record/monitor.jsonl"
    standstill = {"type": "standstill", "since": 10**6, "at": (1 + seconds) * 10**6, "longest_s": 0, "worked_s": 0}
    lines = [json.loads(monitor.read_text().splitlines()[0]), standstill | {"processes": states} | fields, *then]
    monitor.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return summary_of(folder)


@pytest.mark.parametrize(
    ("states", "line", "says"),
    [
        (
            [rank(n, 5, "all_reduce", size=64) if n != 37 else rank(n, 9, entered=9, size=64) for n in range(64)],
            9,
            "Ranks 0 to 36, 38 to 63 are waiting in all_reduce at train.py:5 for rank 37, which has not entered it.",
        ),
        ([rank(0, 5, "barrier"), rank(1, 0, state="exited", threads=[])], 5, "Rank 1 is gone: it has exited."),
        ([rank(0, 5, "barrier"), rank(1, 9, entered=9, state="stopped")], 9, "Rank 1 is stopped by a signal at"),
        ([rank(0, 5, "barrier")], 5, "in barrier at train.py:5, and rank 1 has no record here."),
        ([rank(0, 5, "all_gather"), rank(1, 5, "all_gather")], 5, "Every rank has entered it"),
        (
            [rank(0, 6, busy=True, latest={"site": ["all_reduce", records.SCRIPT, 5]}), rank(1, 9, entered=9)],
            9,
            "Rank 0 is waiting at train.py:6, after queueing all_reduce at train.py:5, for rank 1",
        ),
        (
            [rank(0, 5, "recv", size=3, latest={"peer": 2}), *(rank(n, 9, size=3, waits_in="sleep") for n in (1, 2))],
            9,
            "Rank 0 is waiting in recv at train.py:5 for rank 2,",
        ),
        (
            [rank(0, 5, "barrier", size=3, members=[0, 2]), *(rank(n, 9, entered=9, size=3) for n in (1, 2))],
            9,
            "barrier at train.py:5 for rank 2,",
        ),
    ],
)
def test_who_waits_for_whom(tmp_path, states, line, says):
    report = killed_after(tmp_path, 30, *states)
    assert says in " ".join(report["standstill"]["summary"])
    assert (report["findings"][0]["name"], blamed(report["findings"][0])[0]) == ("standstill", f"line_{line}()")
    assert report["standstill"]["hung"]


@pytest.mark.parametrize(
    "slow",
    [{"busy": True}, *({"label": each, "waits_in": "sleep"} for each in ("evaluation", "checkpoint", "compile"))],
)
def test_waiting_for_long_work_is_no_hang(tmp_path, slow):
    report = killed_after(tmp_path, 90, rank(0, 5, "barrier"), rank(1, 9, entered=9, **slow))
    assert not report["standstill"]["hung"]
    assert "hung" not in report["verdict"]
    assert "train.py:9" in " ".join(report["standstill"]["summary"])


@pytest.mark.parametrize(
    ("state", "earlier"),
    [({"step_s": 4.0}, {}), ({}, {"longest_s": 20}), ({}, {"worked_s": 25}), ({"is_lost": True}, {})],
)
def test_slow_steps_earlier_pauses_and_a_failed_probe_make_no_hang(tmp_path, state, earlier):
    assert killed_after(tmp_path / "plain", 30, rank(0, 5, size=1, waits_in="lock"))["standstill"]["hung"]
    report = killed_after(tmp_path / "run", 30, rank(0, 5, size=1, waits_in="lock", **state), **earlier)
    assert "hung" not in report["verdict"]
    assert "standstill" not in [each["name"] for each in report["findings"]]


def test_a_run_that_went_on_gets_only_a_note(tmp_path):
    then = {"type": "moved", "since": 10**6, "at": 31 * 10**6}, {"type": "exit", "at": 32 * 10**6, "code": 0}
    report = killed_after(tmp_path, 30, rank(0, 5, size=1, waits_in="read"), then=then, overdue=True)
    assert report["standstill"] is None
    assert "stood still for 30.0 s, and then went on" in report["notes"][0]["text"]


def test_a_script_that_catches_ctrl_c_and_exits_well_still_hung(tmp_path):
    ends = {"type": "signal", "number": 2}, {"type": "moved", "since": 10**6}, {"type": "exit", "code": 0}
    then = [each | {"at": 31 * 10**6} for each in ends]
    report = killed_after(tmp_path, 30, rank(0, 5, size=1, waits_in="read"), then=then, overdue=True)
    assert report["standstill"]["hung"]
    assert "long-pause" not in str(report["notes"])


def within(state, file, function):
    """The same snapshot, with one of a library's frames beneath the script's."""
    state["threads"][0]["frames"].append([f"/site-packages/{file}", 1, function, False, ""])
    return state


@pytest.mark.parametrize("dumped", [{}, {"collectives": None, "label": ""}])
def test_a_rank_that_unpickles_what_it_gathered_waits_for_nobody(tmp_path, dumped):
    gathers = rank(0, 5, "gather_object", busy=True, **dumped)
    within(gathers, "torch/distributed/distributed_c10d.py", "_tensor_to_object")
    report = killed_after(tmp_path, 30, gathers, rank(1, 9, "barrier", entered=11))
    assert not report["standstill"]["hung"]
    assert "Rank 0 is working at train.py:5." in report["standstill"]["summary"]


@pytest.mark.parametrize(("last", "hung"), [({"busy": True, "entered": 9}, False), ({"inside": "barrier"}, True)])
def test_a_recv_from_any_rank_hangs_only_if_none_can_send(tmp_path, last, hung):
    states = rank(0, 5, "recv", entered=9, size=3), rank(1, 9, "barrier", size=3), rank(2, 9, size=3, **last)
    assert killed_after(tmp_path, 30, *states)["standstill"]["hung"] == hung


def test_an_open_plot_is_no_hang(tmp_path):
    report = killed_after(tmp_path, 900, within(rank(0, 5, size=1), "matplotlib/pyplot.py", "show"))
    assert not report["standstill"]["hung"]
    assert "The script is showing a plot at train.py:5." in report["standstill"]["summary"]


@pytest.mark.parametrize(
    ("ending", "advice"),
    [
        ({"state": "exited"}, "why rank 1 ended"),
        ({"state": "gone", "threads": []}, "why rank 1 ended"),
        ({"state": "exited", "threads": []}, "the same collectives"),
    ],
)
def test_a_rank_that_crashed_is_not_said_to_have_skipped(tmp_path, ending, advice):
    report = killed_after(tmp_path, 30, rank(0, 5, "barrier"), rank(1, 9, entered=9, **ending))
    assert advice in report["findings"][0]["fix"]
