"""The package as it is shipped: its public names, the base install, and systems that lack Linux's calls."""

import importlib
import inspect
import json
import os
import re
import zipfile

import pytest
from support import ROOT, class_folders, python
from typer.main import get_command

from stoker.cli import app

SURFACE = ROOT / "tests" / "stored" / "public.json"
MODULES = "stoker", "stoker.vision", "stoker.text", "stoker.torch", "stoker.keras", "stoker.train"


def parameters(function):
    shown = inspect.signature(function).parameters.values()
    return [
        re.sub("<function.*>", "...", "*" * (each.kind is each.KEYWORD_ONLY) + str(each.replace(annotation=each.empty)))
        for each in shown
        if each.name != "self"
    ]


def surface():
    """Each public name with its parameters (a star marks those by keyword), and each command with its flags."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not isinstance(value, type):
                found[path] = parameters(value) if callable(value) else []
                continue
            found[path] = parameters(value.__init__)
            for kind in reversed([kind for kind in value.__mro__ if kind.__module__.startswith("stoker")]):
                for member, method in vars(kind).items():
                    if not member.startswith("_"):
                        found[f"{path}.{member}"] = parameters(method) if inspect.isfunction(method) else []
    for name, command in get_command(app).commands.items():
        found[f"stoker {name}"] = sorted(flag for each in command.params for flag in each.opts + each.secondary_opts)
    return found


def test_the_public_surface_is_the_one_that_is_promised():
    """An addition is for good: write it to public.json. Anything else here breaks a user's program."""
    assert surface() == json.loads(SURFACE.read_text())


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs/reference/api.md").read_text() + (ROOT / "docs/reference/commands.md").read_text()
    names = [name for module in MODULES for name in importlib.import_module(module).__all__]
    assert [name for name in [*names, *get_command(app).commands] if not re.search(rf"[`. ]{name}\b", page)] == []


def test_the_wheel_has_every_file(tmp_path):
    assert python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).returncode == 0
    shipped = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert {path.relative_to(ROOT / "src").as_posix() for path in files} | {"stoker/py.typed"} <= shipped


def test_help_imports_nothing_heavy():
    imported = python("-X", "importtime", "-m", "stoker", "--help").stderr
    assert "stoker.cli" in imported
    assert re.findall(r"\| +(numpy|numba|torch|PIL|jinja2|fsspec)$", imported, re.MULTILINE) == []


def without(tmp_path, code):
    """The environment of a Python that runs this code first, as do the ones that it starts."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(code)
    class_folders(tmp_path / "photos", size=(120, 130), suffix="jpg")
    return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}


SCRIPT = """
import numpy as np, stoker
from stoker import vision
photos, crop = stoker.open("photos"), vision.RandomResizedCrop(16)
for data in (photos, photos.cache(), photos.cache("kept")):
    with stoker.Loader(data.map(crop).batch(6), processes=data is photos, workers=2) as loader:
        for epoch in range(2):
            loader.load_state_dict(loader.state_dict() | {"epoch": 0})
            for batch in loader:
                assert np.array_equal(batch["image"], photos.map(crop).batch(6)[0]["image"])
                stoker.step()
assert "holds 6 of 6" in loader.explain()
"""
NO_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys("torch torchvision timm sklearn tensorboard keras tensorflow pyarrow s3fs".split()))
"""
AS_ON_MACOS = """
import os, sys, filelock, numba, psutil
for name in ("sched_getaffinity", "memfd_create"):
    delattr(os, name)
sys.platform = "darwin"
"""
AS_ON_WINDOWS = """
import os, select, signal, socket, sys, filelock, fsspec, numba, psutil, subprocess, multiprocessing.connection
for name in "sched_getaffinity memfd_create pread pwrite preadv lockf fork mkfifo uname".split():
    delattr(os, name)
for name in "SIGURG SIGKILL SIGHUP SIGQUIT SIGUSR1 SIGUSR2 pause pthread_sigmask sigpending".split():
    delattr(signal, name)
del socket.send_fds, select.poll
sys.modules.update(fcntl=None, resource=None)
sys.platform = "other"
"""


@pytest.mark.parametrize("lacking", [NO_EXTRAS, AS_ON_MACOS, AS_ON_WINDOWS], ids=["base", "macos", "windows"])
def test_loading_and_profiling_need_no_extra_and_no_linux(tmp_path, lacking):
    """The other systems are only imitated, by hiding what they lack."""
    options = without(tmp_path, lacking)
    (tmp_path / "script.py").write_text(SCRIPT)
    # The launcher starts the probe before anything can be hidden from it.
    in_process = python("-c", "import stoker\nwith stoker.profile('own'): import script", **options)
    assert (in_process.returncode, "Traceback" in in_process.stderr) == (0, False), in_process.stderr
    assert json.loads((tmp_path / "own" / "report.json").read_text())["steps"] == 6
    (tmp_path / "script.py").write_text("import os\nos._exit(0)")
    for arguments in (
        ["profile", "--out", "run", "script.py"],
        ["pack", "photos", "packed"],
        ["inspect", "packed", "--html"],
    ):
        done = python("-m", "stoker", *arguments, **options)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr


def test_a_missing_extra_is_named_with_its_command(tmp_path):
    options = without(tmp_path, NO_EXTRAS)
    (tmp_path / "data.parquet").write_bytes(b"PAR1")
    for extra, arguments in [
        ("train", ["train", "photos"]),
        ("train", ["predict", "run", "photos"]),
        ("train", ["inspect", "digits"]),
        ("parquet", ["inspect", "data.parquet"]),
    ]:
        [line] = python("-m", "stoker", *arguments, **options).stderr.splitlines()
        assert f'pip install ".[{extra}]"' in line
