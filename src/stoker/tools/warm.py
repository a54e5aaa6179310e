"""Fills the kernel cache ahead of time, in as many processes as there are cores.

A process that compiles for another processor must be told before it imports Numba, so this module imports that late.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from stoker.errors import StokerError, UsageError
from stoker.host.cores import available_cores
from stoker.host.progress import progress
from stoker.kernels.compiler.settings import QUIET
from stoker.kernels.compiler.store import open_store

Variant = tuple[str, str, tuple[Any, ...]]  # a kernel's module, its name and a signature
Entries = dict[str, Variant]  # by their names in the cache

_MOST_PROCESSES = 8  # each takes up to a gigabyte


class Warmed(NamedTuple):
    """What the cache holds: for each processor by name, the number of compiled kernels."""

    folder: Path
    kernels: dict[str, int]


def warm(portable: bool = False) -> Warmed:
    """Compile the kernels of usual pipelines for this processor and, if `portable`, for the levels of its family."""
    from stoker.kernels.compiler.processors import HOST, PORTABLE
    from stoker.tools.usual_pipelines import pipelines

    store = open_store()
    if store.is_temporary:
        tried = " nor ".join(map(str, store.folders[:2]))
        raise UsageError(f"Neither {tried} can be written. Set NUMBA_CACHE_DIR to a folder that can.")
    if portable and not PORTABLE:
        raise UsageError("--portable is for x86-64 and 64-bit ARM processors only. Leave it out.")
    found = {HOST.name: _in_parallel(HOST.name, {}, _run, pipelines().values())}
    for level in PORTABLE if portable else ():
        found[level.name] = _in_parallel(level.name, level.environment(), _build, found[HOST.name].values())
    if any(store.read(name) is None for entries in found.values() for name in entries):
        raise StokerError(
            f"Some kernels could not be saved in {store.folder}. Free some space, or set NUMBA_CACHE_DIR."
        )
    return Warmed(store.folder, {processor: len(entries) for processor, entries in found.items()})


def _in_parallel(
    processor: str, variables: Mapping[str, str], work: Callable[[Any], Entries], items: Collection[Any]
) -> Entries:
    """Do the work for each item in fresh processes with these variables, and return the entries that they used."""
    count, context, entries = min(available_cores(), _MOST_PROCESSES), multiprocessing.get_context("spawn"), Entries()
    with tempfile.TemporaryDirectory() as scratch, progress(f"Compiling for {processor}", len(items)) as advance:
        variables = {**variables, "STOKER_COMPILE": QUIET, "STOKER_CACHE": scratch}
        pool = ProcessPoolExecutor(count, context, _set_up, (variables,))
        try:
            for future in as_completed([pool.submit(work, item) for item in items]):
                entries |= future.result()
                advance(1)
        except BrokenExecutor:
            raise StokerError(
                f"One of the {count} compiling processes was killed, most likely for lack of memory. Run the command "
                "again with more memory or fewer cores. What is compiled already is kept."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)
    return entries


def _set_up(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)
    for switch in ("STOKER_FUSE", "STOKER_SEEK_INDEX", "STOKER_MIRROR"):  # later runs may have other settings
        os.environ.pop(switch, None)
    from stoker.kernels.compiler import dispatcher

    del dispatcher.usable[1:]  # portable code must not stand in for what is to be compiled


def _run(pipeline: Callable[[Path], None]) -> Entries:
    from stoker.kernels.compiler.dispatcher import kernels

    pipeline(Path(tempfile.mkdtemp(dir=os.environ["STOKER_CACHE"])))
    return {each.entry_name(types): (*each.import_name, types) for each in kernels for types in each.overloads}


def _build(variant: Variant) -> Entries:
    from stoker.kernels.compiler.dispatcher import build_by_name

    return {build_by_name(*variant).entry_name(variant[2]): variant}
