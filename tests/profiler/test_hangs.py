"""A run that stops moving says where. The real runs all stand at the same time, since each takes some seconds."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from support import blamed, profile

from stoker.report.files import report, summary_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="waits are read from /proc")

PRELUDE = """
import ctypes, os, subprocess, sys, threading, time, stoker
def train(batches=range(16)):
    for _ in batches:
        time.sleep(0.01), stoker.step()
def load(index):
    if index == 20:
        os.mkfifo("fifo")
        open("fifo").read()  # culprit
    return index
def hold_the_gil():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)  # culprit
"""
RANKS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
# The script, the signal that ends it, and what has to be said of it.
HANGS = {
    "skipped": (
        RANKS
        + """
for step in range(20):
    if (rank, step) != (1, 10):
        dist.all_reduce(torch.ones(1))  # skipped
    stoker.step()
dist.barrier()  # culprit
""",
        signal.SIGTERM,
        ["Rank 0 is waiting in all_reduce", "for rank 1, which has not entered it", "19 of the 20 calls"],
    ),
    "ddp": (
        RANKS
        + """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
def read(index): return load(index + 10 * rank - 10)
class Data:
    __len__, __getitem__ = lambda _: 25, lambda _, index: read(index)
for _ in torch.utils.data.DataLoader(Data(), num_workers=1):
    model(torch.ones(1, 2)).sum().backward()
""",
        signal.SIGKILL,
        [
            "Rank 0 is waiting in DDP's gradient exchange",
            "Rank 1 is waiting for a batch",
            "of rank 1 is waiting for the",
        ],
    ),
    "thread-worker": (
        "train(stoker.Loader(stoker.source(range(40)).map(load).batch(1), workers=2, processes=False))",
        signal.SIGINT,
        ["The script is waiting for a batch", "Thread 'stoker-", "the other end of a FIFO"],
    ),
    "process-worker": (
        "train(stoker.Loader(stoker.source(range(40)).map(load).batch(1), workers=2, processes=True))",
        signal.SIGTERM,
        ["The script is waiting for a batch", "Worker ", "the other end of a FIFO"],
    ),
    "pipe": (
        'train()\nsubprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE).stdout.read()  # culprit',
        signal.SIGKILL,
        ["The script is waiting to read from a pipe", "(sleep) holds open"],
    ),
    "lock": (
        "train()\nlock = threading.Lock()\nlock.acquire()\nlock.acquire()  # culprit",
        signal.SIGTERM,
        ["The script is waiting for a lock"],
    ),
    "gil": (
        "train()\n(thread := threading.Thread(target=hold_the_gil)).start()\nthread.join()",
        signal.SIGKILL,
        ["hread", "holds the GIL"],
    ),
}
LONG_CHECKPOINT = """
train()
with open(os.devnull, "wb") as file:
    for _ in range(170):
        file.write(bytes(1 << 20)), time.sleep(0.1)
train()
"""


def run_until_it_speaks(folder, code, number):
    (folder / "script.py").write_text(PRELUDE + code)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    command = ["--", sys.executable, *torchrun] if RANKS in code else []
    launcher = psutil.Popen(
        [
            "env",
            "--default-signal=INT",
            sys.executable,
            "-m",
            "stoker",
            "profile",
            "--out",
            "run",
            *command,
            "script.py",
        ],
        cwd=folder,
        stderr=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": "1", "STOKER_TRACE": "off", "GLOO_SOCKET_IFNAME": "lo"},
        bufsize=0,
    )
    said, family = b"", []
    try:
        while b"stoker:   " not in said and (more := launcher.stderr.read(1 << 16)):
            said += more
        if number:
            family = launcher.children(recursive=True)
            launcher.send_signal(number)
        launcher.wait(120)
    finally:
        for process in [launcher, *family]:
            with contextlib.suppress(psutil.Error):
                process.kill()
    return SimpleNamespace(folder=folder, said=said.decode(), code=launcher.returncode, rest=launcher.stderr.read())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    scripts = {name: hang[:2] for name, hang in HANGS.items()} | {"checkpoint": (LONG_CHECKPOINT, None)}
    with ThreadPoolExecutor(len(scripts)) as pool:
        started = {n: pool.submit(run_until_it_speaks, tmp_path_factory.mktemp(n), *s) for n, s in scripts.items()}
        return {name: future.result() for name, future in started.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_named_while_it_lasts_and_in_the_report(runs, name, capsys):
    run, (_, number, phrases) = runs[name], HANGS[name]
    if number == signal.SIGKILL:
        assert not (run.folder / "run/report.json").exists()
        report(run.folder / "run", sys.stdout)
    summary = " ".join((capsys.readouterr().out + run.rest.decode()).split())
    found = json.loads((run.folder / "run/report.json").read_text())
    first = found["findings"][0]
    assert (first["name"], found["standstill"]["hung"]) == ("standstill", True)
    assert found["verdict"].startswith("The run hung")
    assert blamed(first)[0].endswith("# culprit")
    assert sum(found["phases"].values()) == pytest.approx(found["wall_s"], abs=1e-3)
    place = f"script.py:{first['locations'][0]['line']}"
    for text in (run.said, summary, " ".join(found["standstill"]["summary"])):
        assert [phrase for phrase in [*phrases, place] if phrase not in text] == [], text
    assert ("the run hangs" in run.said) == (name == "skipped")
    assert RANKS in HANGS[name][0] or run.code == -number


@pytest.mark.slow
def test_the_page_has_the_stack_of_every_rank_and_worker(runs, browser):
    report(runs["ddp"].folder / "run", sys.stdout)
    page = browser.new_page()
    page.goto((runs["ddp"].folder / "run/report.html").as_uri())
    assert page.inner_text("h1").startswith("The run hung")
    stacks = page.locator("#standstill summary").all_inner_texts()
    assert {"rank 0", "rank 1"} <= {each.partition(",")[0] for each in stacks}
    assert any(each.startswith("worker") for each in stacks)
    assert "# culprit" in page.inner_text("#standstill table")


@pytest.mark.slow
def test_a_long_checkpoint_is_no_hang(runs):
    run = runs["checkpoint"]
    found = summary_of(run.folder / "run")
    assert (run.code, found["steps"], found["standstill"]) == (0, 32, None)
    assert "stoker:" not in run.said
    assert "standstill" not in [each["name"] for each in found["findings"]]


def test_the_script_sees_no_thread_signal_or_write_of_the_probes(tmp_path):
    code = """
    import ctypes, os, signal, sys, threading, time, stoker
    stoker.step()
    print(len(os.listdir("/proc/self/task")))
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    print(threading.active_count(), min(len(sys._current_frames()) for _ in range(5) if not time.sleep(0.01)))
    done.set(), thread.join()
    os.closerange(3, 4096)
    with open("mine", "wb") as file:
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        ctypes.PyDLL(None).usleep(2_300_000)  # holds the GIL for as long as it takes to be dumped
    print(os.path.getsize("mine"))
    """
    done = profile(tmp_path, textwrap.dedent(code))
    assert (done.returncode, done.stdout.split()) == (0, ["1", "2", "2", "0"]), done.stderr
