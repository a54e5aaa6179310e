"""A trial sees its own writes, and the user's files stay as they are."""

import ctypes
import os
import subprocess
import sys

import pytest
from support import python

# It runs to its end without Stoker too, so the real file system is the oracle for what it sees.
WRITES = """
import glob, json, os, shutil, subprocess, sys, tempfile
from pathlib import Path
import numpy as np
import stoker

seen = []
for root in map(Path, sys.argv[1:]):
    (root / "model.pt").write_text("new")
    with open(root / "log.txt", "a") as log:
        log.write(" and more")
    shutil.rmtree(root / "old")
    seen.append((root / "old/epoch.pt").exists())
    os.makedirs(root / "old/deep")
    np.save(root / "old/deep/array.npy", np.arange(3))
    with tempfile.NamedTemporaryFile("w", dir=root, delete=False) as file:
        file.write("atomic")
    os.replace(file.name, root / "best.pt")
    os.rename(root / "last.pt", root / "previous.pt")
    os.remove(root / "stale.pt")
    shutil.copy(root / "previous.pt", root / "copy.pt")
    mapped = np.memmap(root / "tokens.bin")
    mapped[0] = 65
    mapped.flush()
    (root / "link.pt").write_text("through a link")
    try:
        open(root / "best.pt", "x")
    except FileExistsError:
        seen.append("exists")
    seen += [(root / name).read_text() for name in ("log.txt", "best.pt", "copy.pt", "tokens.bin", "link.pt")]
    seen += [sorted(os.listdir(root)), sorted(path.name for path in root.rglob("*.npy"))]
    seen.append(glob.glob("*.pt", root_dir=root / "old"))
    seen.append(np.load(root / "old/deep/array.npy").tolist())
    if "NATIVE" in os.environ:
        subprocess.call(["sh", "-c", 'echo native > "$0/model.pt"; rm "$0/log.txt"; touch "$0/new"', root])
print(json.dumps(seen))
for step in range(40):
    stoker.step()
"""


def fill(folder):
    (folder / "old").mkdir(parents=True)
    for name in ("model.pt", "log.txt", "old/epoch.pt", "best.pt", "last.pt", "stale.pt", "tokens.bin", "target.pt"):
        (folder / name).write_text(f"the user's {name}")
    (folder / "link.pt").symlink_to("target.pt")


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def has_landlock():
    return ctypes.CDLL(None).syscall(444, None, 0, 1) > 0


@pytest.fixture
def project(tmp_path):
    """The working folder. The script writes to a folder in it, and to one outside."""
    for folder in ("project/out", "elsewhere"):
        fill(tmp_path / folder)
    (tmp_path / "project/script.py").write_text(WRITES)
    return tmp_path / "project"


def tune(project, *options, **environment):
    arguments = "-m", "stoker", "tune", "--out", "../run", *options, "script.py", "out", project.parent / "elsewhere"
    return python(*arguments, cwd=project, env=os.environ | environment)


@pytest.mark.parametrize("sandbox", ["overlay,landlock", "landlock", "none"])
def test_writes_are_seen_by_the_script_alone(project, sandbox):
    before = contents(project), contents(project.parent / "elsewhere")
    native = {"NATIVE": "1"} if "landlock" in sandbox and has_landlock() else {}
    done = tune(project, STOKER_SANDBOX=sandbox, **native)
    assert done.returncode == 0, done.stderr
    assert ("no Landlock" in " ".join(done.stderr.split())) == (not native)
    assert (contents(project), contents(project.parent / "elsewhere")) == before
    bare = python("script.py", "out", project.parent / "elsewhere", cwd=project)
    assert bare.stdout.strip() in (project.parent / "run/trials/1.log").read_text().splitlines()


def test_a_writable_folder_is_really_written_to(project):
    assert tune(project, "--writable", "out", "--lever", "threads").returncode == 0
    assert (project / "out/model.pt").read_text() == "new"
    assert (project.parent / "elsewhere/model.pt").read_text() == "the user's model.pt"


@pytest.mark.skipif(not has_landlock(), reason="needs Landlock")
def test_a_refused_write_names_the_flag(project):
    (project / "script.py").write_text("import subprocess, sys; subprocess.check_call(['touch', sys.argv[2] + '/a'])")
    assert "name the folder with --writable" in tune(project).stderr


def test_native_code_reads_what_the_script_made_in_its_folder(project):
    if subprocess.call(["unshare", "-Urm", "true"]):
        pytest.skip("needs mount namespaces")
    code = "import os, stoker; os.system('mkdir made; echo 7 > made/a; cat made/a'); [stoker.step() for _ in range(9)]"
    (project / "script.py").write_text(code)
    assert tune(project).returncode == 0
    assert (project.parent / "run/trials/1.log").read_text() == "7\n"
    assert not (project / "made").exists()


def test_what_follows_the_loop_never_reaches_out(project):
    code = (
        "import os, time, stoker\nfor _ in range(9):\n    stoker.step()\ntime.sleep(0.1)\nos.system('echo uploading')"
    )
    (project / "script.py").write_text(code)
    assert tune(project).returncode == 0
    assert (project.parent / "run/trials/1.log").read_text() == ""


def test_a_link_does_not_lead_a_write_out_of_the_overlay(project):
    (project / "folder").symlink_to("../elsewhere")
    (project / "file").symlink_to("../elsewhere/best.pt")
    code = """if True:
    import stoker
    for name in ("folder/model.pt", "file"):
        with open(name, "a") as file:
            file.write(", changed")
        print(open(name).read())
    [stoker.step() for _ in range(9)]
    """
    (project / "script.py").write_text(code)
    before = contents(project.parent / "elsewhere")
    assert tune(project, STOKER_SANDBOX="overlay").returncode == 0
    assert contents(project.parent / "elsewhere") == before
    assert (project.parent / "run/trials/1.log").read_text().count(".pt, changed") == 2


def test_a_wrapper_that_would_lose_the_hooks_is_stopped(project):
    (project / "script.py").write_text("import time; time.sleep(20); print('finished')")
    wrapper = "sh", "-c", f"PYTHONPATH=. {sys.executable} script.py; true"
    assert "replaces PYTHONPATH" in python("-m", "stoker", "tune", "--", *wrapper, cwd=project).stderr
