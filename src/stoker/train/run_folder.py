"""A training run's use of its folder: locking it, profiling into it, and writing the report at the end."""

import contextlib
import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from stoker.errors import StorageError, UsageError
from stoker.probe import session
from stoker.probe.recording import recording
from stoker.record import live, run_folder
from stoker.record.writer import FOLDER
from stoker.report import report_safely
from stoker.report.live.sentry import Sentry
from stoker.train.callback import Run
from stoker.train.distributed.group import Group

_RESULTS = "model.pt", "best.pt", "metrics.json"
_MOST_RECORDED_RANKS, _MOST_RECORD_BYTES = 16, 64 << 20


def _claim(run: Run, checkpoint: Path, resume: bool, stack: contextlib.ExitStack) -> None:
    """Check that the run may write to its folder, lock that until `stack` closes, and move an earlier attempt aside."""
    out = run.out
    assert out is not None
    if not resume:
        run_folder.check_free(out)
        if checkpoint.exists():
            raise UsageError(f"{checkpoint} belongs to an earlier run. Resume that, or choose another folder.")
    # A run that was killed before its first checkpoint has no report, and may start again.
    elif not run.step and any((out / name).exists() for name in _RESULTS) and (out / "report.json").exists():
        raise UsageError(f"{out} holds a finished run but no checkpoint, so it cannot be resumed. Choose another.")
    try:
        for folder in (out, checkpoint.parent):
            folder.mkdir(parents=True, exist_ok=True)
        is_new = not (out / "tensorboard").exists()
        stack.callback(lambda: run_folder.discard(out) if is_new and not run.step else None)
        stack.enter_context(filelock.FileLock(out / ".lock", timeout=0))
        stack.callback((out / ".lock").unlink, missing_ok=True)
        for left in {*out.glob(".*.partial"), *checkpoint.parent.glob(".*.partial")}:  # by a run that was killed
            left.unlink()
        run_folder.set_aside(out)
    except filelock.Timeout:
        stack.pop_all()
        raise UsageError(f"Another run is writing to {out}. Wait for it to end, or choose another folder.") from None
    except OSError as error:
        raise StorageError(f"Cannot write to {out}: {error.strerror}. Choose another folder.") from error


@contextlib.contextmanager
def use_run_folder(
    run: Run, checkpoint: Path, group: Group, resume: bool, began: float, verbose: bool
) -> Iterator[None]:
    """Lock the run folder, profile the block, and write the report however the block ends."""
    assert run.out is not None
    with contextlib.ExitStack() as stack:
        group.on_rank_zero(lambda: _claim(run, checkpoint, resume, stack))
        began = group.on_rank_zero(lambda: began) if group.size > 1 else began
        if session.current is not None:  # the whole script is being profiled, and that report will cover this
            stack.callback(_record_outcome, run)
            yield
            return
        # A rank that does not share rank 0's disk records in a folder of its own, and sends that at the end.
        is_shared = _shares_folder(run.out, group) and group.rank < _MOST_RECORDED_RANKS
        folder = run.out if is_shared else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / FOLDER).mkdir(exist_ok=True)
        sentry = None if is_shared and group.rank else Sentry(folder, speaks=not group.rank)
        succeeded = False
        try:
            with recording(folder, began, sys.orig_argv, sentry):
                try:
                    yield
                    succeeded = True
                finally:
                    _record_outcome(run)
        finally:
            if succeeded and group.size > 1:
                _gather_records(folder, group, is_shared)
            if group.rank == 0 and run.step:
                report_safely(folder, sys.stdout if verbose else io.StringIO())


def _shares_folder(out: Path, group: Group) -> bool:
    """Return whether this rank's `out` is rank 0's, by a folder with a random name that rank 0 makes in it."""

    def mark() -> str:
        (out / FOLDER).mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".shared-", dir=out / FOLDER)).name

    if group.size == 1:
        return True
    marker = out / FOLDER / group.on_rank_zero(mark)
    is_shared = marker.exists()
    group.gather(is_shared)
    if group.rank == 0:
        marker.rmdir()
    return is_shared


def _record_outcome(run: Run) -> None:
    live.note("trainer", health=run.health, callbacks={name: round(s, 6) for name, s in run.callback_s.items()})


def _gather_records(folder: Path, group: Group, is_shared: bool) -> None:
    """Copy the other ranks' records into rank 0's folder, so that the report covers them without a shared disk."""
    files = [] if is_shared else [path for path in (folder / FOLDER).glob("*.jsonl") if path.stem != "monitor"]
    wanted = 0 < group.rank < _MOST_RECORDED_RANKS and sum(path.stat().st_size for path in files) < _MOST_RECORD_BYTES
    for rank, texts in enumerate(group.gather([path.read_bytes() for path in files] if wanted else [])):
        for number, text in enumerate(texts):
            with contextlib.suppress(OSError):
                (folder / FOLDER / f"rank-{rank}-{number}.jsonl").write_bytes(text)
