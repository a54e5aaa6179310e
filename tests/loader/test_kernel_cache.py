"""Compiling kernels, and their cache. Most tests use one tiny kernel of their own, in fresh processes."""

import importlib
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import textwrap
import time

import pytest
from numba.core import event
from support import eventually

import stoker
import stoker.kernels
from stoker.kernels.compiler import dispatcher, processors, waits
from stoker.kernels.compiler.store import Store, open_store
from stoker.kernels.jit import is_ready

MODULE = """
import os
from numba.core import event
from stoker.kernels.jit import helper, kernel

class Log(event.Listener):
    def on_start(self, happened):
        if happened.data["dispatcher"] is scaled:
            with open(os.path.join(os.path.dirname(__file__), "compiled"), "a") as file:
                print(os.getpid(), file=file)
    def on_end(self, happened):
        pass

event.register("numba:compile", Log())

@helper
def checked(number):
    if number < 0:
        raise ValueError(number)
    return number

@kernel
def scaled(number):
    return checked(number) * 7
"""


class Project:
    """A module with a kernel, an empty cache, and a record of the processes that have compiled the kernel."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "numba" / "stoker"
        (folder / "tiny.py").write_text(MODULE)
        (folder / "compiled").touch()

    def start(self, code, **variables):
        places = {"NUMBA_CACHE_DIR": str(self.cache.parent), "XDG_CACHE_HOME": str(self.folder / "home")}
        environment = os.environ | places | variables
        command = [sys.executable, "-c", "from tiny import *\n" + textwrap.dedent(code)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=environment, **pipes)

    def run(self, code="print(scaled(6))", **variables):
        process = self.start(code, **variables)
        printed, self.said = process.communicate(timeout=300)
        assert process.returncode == 0, self.said
        return printed.split()

    @property
    def compilers(self):
        return (self.folder / "compiled").read_text().split()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def load(project, monkeypatch):
    """Imports the project's kernel afresh into this process, as another run would, with the project's cache."""
    project.cache.mkdir(parents=True)
    monkeypatch.setattr("stoker.kernels.compiler.store._store", Store([project.cache]))
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.setitem(event._registered, "numba:compile", [])

    def load():
        sys.modules.pop("tiny", None)
        return importlib.import_module("tiny").scaled

    yield load
    sys.modules.pop("tiny", None)


def flipped(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


def test_a_damaged_entry_is_compiled_again_and_mended(project, load):
    assert load()(6) == 42
    [entry] = project.cache.iterdir()
    for count, damage in enumerate([flipped, lambda data: data[:-1], lambda data: b""], 2):
        entry.write_bytes(damage(entry.read_bytes()))
        assert (load()(6), load()(6), len(project.compilers)) == (42, 42, count)


def test_a_sound_entry_under_the_name_of_another_is_not_loaded(project, load):
    load()(6)
    [for_integers] = project.cache.iterdir()
    load()(0.5)
    [for_floats] = set(project.cache.iterdir()) - {for_integers}
    shutil.copy(for_integers, for_floats)
    assert (load()(0.5), len(project.compilers)) == (3.5, 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [("numba.__version__", "0.1"), ("llvmlite.__version__", "0.1"), ("sys.abiflags", "t"), ("numpy.__version__", "1")],
)
def test_code_from_another_toolchain_is_not_loaded(project, load, monkeypatch, name, value):
    kernel = load()
    kernel(6)
    ours = kernel.entry_name(kernel.signatures[0])
    monkeypatch.setattr(name, value)
    monkeypatch.setattr(dispatcher, "_toolchain", dispatcher._toolchain.__wrapped__)
    assert kernel.entry_name(kernel.signatures[0]) != ours
    assert not load().load(kernel.signatures[0])


def test_a_helper_raises_its_error_whether_compiled_or_loaded(load):
    for kernel in (load(), load()):
        with pytest.raises(ValueError, match="-3"):
            kernel(-3)
        compiled = kernel.overloads[kernel.signatures[0]]
        assert compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def test_the_scripts_own_numba_code_can_use_what_was_compiled_for_a_kernel():
    import numba
    import numpy as np

    from stoker.kernels.compiler.libraries import lean_compiler

    def lowest(count):
        return min(np.int8(3), np.int8(4)) + np.zeros((count, 1, 1, 1, 1), np.int8).size

    with numba.core.compiler_lock.global_compiler_lock, lean_compiler():
        assert numba.njit(lowest)(1) == 4
    own = numba.njit(lowest)
    assert own(2) == 5
    with pytest.raises(ValueError, match="negative dimensions"):
        own(-1)


def test_a_full_disk_costs_only_time(project, load, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert load()(6) == 42
    assert not list(project.cache.iterdir())


def test_a_full_cache_drops_what_was_read_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.kernels.compiler.store._MOST_BYTES", 2500)
    store = Store([tmp_path])
    (tmp_path / "module.pyc").write_bytes(bytes(9000))
    for name, read_at in [("a.nbc", 300), ("b.nbc", 100), ("c.nbc", 200)]:
        store.write(name, bytes(1000))
        os.utime(tmp_path / name, (read_at, 1))
    store.write("d.nbc", bytes(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.nbc", "c.nbc", "d.nbc", "module.pyc"]


def test_a_cache_that_is_deleted_during_a_run_is_made_again(project, load):
    shutil.rmtree(project.cache)
    assert (load()(6), load()(6), len(project.compilers)) == (42, 42, 1)


def test_a_strangers_entry_is_not_loaded_from_a_folder_that_anybody_could_have_made(tmp_path, monkeypatch):
    store = Store([tmp_path / "stoker"])
    store.write("a.nbc", b"code")
    tmp_path.chmod(0o1777)
    assert store.read("a.nbc") == b"code"
    monkeypatch.setattr("stoker.kernels.compiler.store._TRUSTED_USERS", set())
    assert store.read("a.nbc") is None


def test_a_cache_that_cannot_be_written_is_still_read(project, load, monkeypatch):
    import tempfile

    load()(6)
    usual = tempfile.TemporaryFile

    def refuse(dir, **named):  # root may write anywhere, whatever a folder's mode
        if dir == project.cache:
            raise PermissionError
        return usual(dir=dir, **named)

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    monkeypatch.setattr("stoker.kernels.compiler.store._store", None)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(project.cache.parent))
    monkeypatch.setattr("stoker.kernels.compiler.store.user_cache_path", lambda *_, **__: project.folder / "home")
    assert (load()(6), len(project.compilers)) == (42, 1)
    assert (load()(0.5), load()(0.5), len(project.compilers)) == (3.5, 3.5, 2)
    assert len(list(project.cache.iterdir())) == len(list(open_store().folder.iterdir())) == 1


def test_an_edit_to_an_imported_module_changes_the_digest(tmp_path, monkeypatch):
    from stoker.kernels.compiler import sources

    (folder := tmp_path / "stoker" / "kernels").mkdir(parents=True)
    monkeypatch.setattr(sources, "_ROOT", tmp_path)
    monkeypatch.setattr(sources, "_read", sources._read.__wrapped__)
    texts = {
        "a": "from stoker.kernels import (\n    b as c,\n)",
        "b": "from stoker.kernels.d import X",
        "d": "",
        "e": "",
    }

    def digest(**edits):
        for name, text in (texts | edits).items():
            (folder / f"{name}.py").write_text(text)
        return sources.source_digest.__wrapped__(folder / "a.py")

    assert digest() == digest(e="X = 1") != digest(d="X = 1")


@pytest.mark.skipif(not any(map(processors.HOST.runs, processors.PORTABLE)), reason="needs a portable level")
def test_a_processor_loads_only_its_own_code_or_that_of_a_level_that_it_includes(project, load):
    assert load()(6) == 42
    level = dispatcher.usable[-1]
    assert project.run("print(scaled(6), scaled(0.5))", **level.environment()) == ["42", "3.5"]
    assert len(project.compilers) == 3
    assert (load()(0.5), len(project.compilers)) == (3.5, 3)
    assert project.run("print(scaled(0.5))", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == ["3.5"]
    assert len(project.compilers) == 4


def test_processes_and_threads_compile_once_and_announce_a_long_wait_once(project):
    code = """
        import multiprocessing, time
        from concurrent.futures import ThreadPoolExecutor
        class Slow(Log):
            on_start = lambda _, happened: happened.data["dispatcher"] is scaled and time.sleep(1.2)
        event.register("numba:compile", Slow())
        def work(number):
            return list(ThreadPoolExecutor(2).map(scaled, [number, number]))
        with multiprocessing.get_context("fork").Pool(3) as pool:
            print(sum(map(sum, pool.map(work, [1, 2, 3], 1))))
    """
    assert project.run(code, STOKER_COMPILE="wait") == ["84"]
    assert len(project.compilers) == project.said.count("compiling kernels") == 1


def test_a_short_wait_is_not_announced(load, monkeypatch, capfd):
    monkeypatch.setenv("STOKER_COMPILE", "wait")
    monkeypatch.setattr("stoker.kernels.compiler.notice._WORTH_TELLING_S", 3600)
    assert (load()(6), capfd.readouterr().err) == (42, "")


def test_a_script_that_ends_at_once_leaves_the_kernel_for_the_next_run(project, load):
    code = "from stoker.kernels.jit import is_ready; print(is_ready(scaled, 1), is_ready(scaled, 2), os.getpid())"
    *answers, script = project.run(code, STOKER_COMPILE="background", PYTHONWARNINGS="error::ResourceWarning")
    assert (answers, project.said) == (["False", "False"], "")
    deadline = time.monotonic() + 300
    while [path.suffix for path in project.cache.iterdir()] != [".nbc"] and time.monotonic() < deadline:
        time.sleep(0.05)
    assert load()(6) == 42
    [compiler] = project.compilers
    assert compiler not in (script, str(os.getpid()))


@pytest.mark.parametrize("executable", ["missing/python", "host-program"])
def test_a_kernel_becomes_ready_even_if_no_process_can_start(project, load, monkeypatch, executable):
    (project.folder / "host-program").write_text("#!/bin/sh\nsleep 20\n")  # one in which Python is embedded
    (project.folder / "host-program").chmod(0o755)
    monkeypatch.setenv("STOKER_COMPILE", "background")
    monkeypatch.setattr(sys, "executable", str(project.folder / executable))
    kernel = load()
    assert not is_ready(kernel, 6)
    time.sleep(0.1)
    assert is_ready(kernel, 6)
    assert (kernel(6), project.compilers) == (42, [str(os.getpid())])


def test_a_kernel_becomes_ready_even_if_its_compiler_is_killed(project, load, monkeypatch):
    from stoker.kernels.compiler import processes

    monkeypatch.setenv("STOKER_COMPILE", "background")
    kernel = load()
    assert not is_ready(kernel, 6)
    processes._started[-1].kill()
    assert eventually(lambda: is_ready(kernel, 6))
    assert kernel(6) == 42


def test_a_function_is_begun_again_once_another_process_has_compiled_its_kernel(project, load, monkeypatch):
    from stoker.kernels.compiler.background import run_if_compiled

    monkeypatch.setenv("STOKER_COMPILE", "background")
    kernel, seen = load(), []

    def use():
        seen.append("begun")
        seen.append(kernel(6))

    assert not run_if_compiled(use)
    while not run_if_compiled(use):
        time.sleep(0.05)
    assert seen == ["begun", "begun", 42]
    assert str(os.getpid()) not in project.compilers


def test_the_drop_in_goes_on_with_pillow_while_its_kernels_compile(tmp_path, monkeypatch):
    import torch
    from PIL import Image
    from torchvision.transforms import v2

    from stoker.torch import DataLoader
    from stoker.torch.fusion import fetch, render

    Image.effect_noise((200, 150), 60).convert("RGB").save(path := tmp_path / "a.jpg")
    transform = v2.Compose([v2.Resize(70), v2.ColorJitter((2, 2)), v2.PILToTensor()])

    class Photos(torch.utils.data.Dataset):
        __len__, __getitem__ = lambda _: 4, lambda _, n: transform(Image.open(path).convert("RGB"))

    def stopped():
        attempts.append(1)
        raise dispatcher.NotCompiled(None, ())

    attempts = []
    monkeypatch.setenv("STOKER_COMPILE", "background")
    monkeypatch.setattr("stoker.kernels.compiler.background.are_loaded", lambda _: False)
    monkeypatch.setattr(render, "warm_up", stopped)
    monkeypatch.setattr(fetch, "_kernels", None)
    monkeypatch.setattr(fetch, "_process_decoding_s", 100.0)
    assert [torch.equal(sample, Photos()[0]) for [sample] in DataLoader(Photos(), num_workers=0)] == [True] * 4
    assert (attempts, fetch.kernels()) == ([1], None)


def test_the_work_for_other_cores_calls_the_very_kernels_that_a_chain_needs():
    code = """
import pickle, numpy, stoker
from stoker import vision as v
from stoker.kernels.compiler import dispatcher
from stoker.vision.ops import base
loaded = lambda: {(each.__name__, types) for each in dispatcher.kernels for types in each.overloads}
base.expect = lambda _, works: [pickle.loads(pickle.dumps(work))() for work in works] and ahead.update(loaded())
ahead, data = set(), stoker.source({"image": numpy.zeros((2, 50, 40, 3), "uint8")})
data = data.map(v.RandomResizedCrop(8), v.ColorJitter(0.5), v.Normalize(0, 1), v.RandomErasing())
list(stoker.Loader(data.batch(2), workers=0))
print(bool(ahead), *sorted({name for name, _ in loaded() - ahead} - {"derive_each"}))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def test_a_wait_for_the_compiler_is_a_stage_of_its_own(load, monkeypatch):
    from stoker.data.exec.clock import Clock, StageStats

    monkeypatch.setenv("STOKER_COMPILE", "wait")
    monkeypatch.setattr("stoker.kernels.compiler.notice._has_told", True)
    kernel, stats, began, clock = load(), StageStats(), time.perf_counter(), Clock()
    kernel(6)
    clock.lap("step", 1)
    stats.add(clock.stages.values())
    stages = {stage.name: stage.wall_s for stage in stats.stages()}
    assert stages.keys() == {"compile kernels", "step"}
    assert 0 <= sum(stages.values()) <= time.perf_counter() - began
    assert not waits.of_process


def test_an_unknown_mode_is_refused(load, monkeypatch):
    monkeypatch.setenv("STOKER_COMPILE", "later")
    with pytest.raises(stoker.StokerError, match="background, wait or quiet, not 'later'"):
        load()(6)


def test_warm_refuses_a_cache_that_would_not_last(command, monkeypatch, tmp_path):
    monkeypatch.setattr("stoker.kernels.compiler.store._store", Store([tmp_path / "a", tmp_path / "b"], True))
    assert "Set NUMBA_CACHE_DIR" in command("warm", status=1)


@pytest.mark.slow
def test_warm_compiles_for_each_processor(project):
    code = """
        from stoker.cli import app
        from stoker.tools import usual_pipelines
        usual_pipelines.pipelines = lambda: {"tiny": use}
        app(["warm", "--portable"])
    """
    (project.folder / "tiny.py").write_text(MODULE + "\ndef use(folder):\n    scaled(6)\n")
    printed = " ".join(project.run(code))
    names = {processor.name for processor in (processors.HOST, *processors.PORTABLE)}
    assert str(project.cache) in printed
    assert all(f"1 for {name}" in printed for name in names)
    assert len(list(project.cache.glob("*.nbc"))) == len(project.compilers) == 1 + len(processors.PORTABLE)


@pytest.mark.slow
def test_the_pipelines_of_warm_reach_every_kernel(tmp_path):
    """They use the suite's own cache, and leave out those that only repeat kernels for other types."""
    for module in pkgutil.walk_packages(stoker.kernels.__path__, "stoker.kernels."):
        importlib.import_module(module.name)
    code = """if True:
        import json, pathlib, tempfile
        from stoker.kernels.compiler.dispatcher import kernels
        from stoker.tools.usual_pipelines import pipelines
        for name, run in pipelines().items():
            if not name.endswith("float16"):
                run(pathlib.Path(tempfile.mkdtemp(dir=".")))
        print(json.dumps([".".join(each.import_name) for each in kernels if each.overloads]))
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    defined = {".".join(each.import_name) for each in dispatcher.kernels if each.import_name[0].startswith("stoker.")}
    assert defined - set(json.loads(done.stdout)) == set()
