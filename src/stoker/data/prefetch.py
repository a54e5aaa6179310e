"""Keep the workers supplied with jobs, and hand their values over in order."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from stoker.data.workers import WATCH_S, Job, Workers

T = TypeVar("T")
_STEPS_TO_BE_AHEAD = 4  # or as many as one pause of the loop could have left ready


class Prefetcher(Generic[T]):
    """Runs up to `depth` jobs ahead of the consumer. None passes straight through.

    With `feeder`, a thread draws the jobs, since making one may take long. Without, the consumer does.
    """

    def __init__(self, jobs: Iterator[Job[T] | None], workers: Workers, feeder: bool) -> None:
        self.workers, self.depth = workers, 0
        self.tasks_each = 1
        self.ran_dry = False  # the workers have finished all that they were allowed to start
        self._jobs, self._feeder = jobs, feeder
        self._ready_in_a_row = 0
        self._held: deque[Job[T] | BaseException | None] = deque()
        self._changed = threading.Condition()
        self._feeding = self._drawing = self._exhausted = False

    def __len__(self) -> int:
        return len(self._held)

    def set_depth(self, depth: int) -> None:
        with self._changed:
            self.depth = depth
            self._changed.notify_all()
        if depth and self._feeder and not self._feeding:
            self._feeding = True
            self.workers.spawn("feeder", self._feed)

    def _feed(self) -> None:
        while not self._exhausted:
            with self._changed:
                while not self.workers.stopping.is_set() and (self._drawing or len(self._held) >= self.depth):
                    self._changed.wait()
                if self.workers.stopping.is_set():
                    return
                self._drawing = True
            self._draw(BaseException)

    def _draw(self, held_back: type[BaseException] = Exception) -> None:
        """An error waits its turn behind the jobs that came before it."""
        entries: list[Job[T] | BaseException | None] = []
        try:
            job = next(self._jobs)
            entries.append(job and self.workers.submit(job))
            self.tasks_each = job.task_count if job else self.tasks_each
        except StopIteration:
            self._exhausted = True
        except held_back as error:
            entries, self._exhausted = [error], True
        finally:
            with self._changed:
                self._held += entries
                self._drawing = False
                self._changed.notify_all()

    def top_up(self) -> None:
        while not (self._feeder or self._exhausted) and len(self._held) < self.depth:
            self._draw()

    def get(self, deadline: float | None = None) -> T | None:
        """None, too, once the jobs have run out."""
        if not (self.depth or self.workers.count or self._drawing or self._held):
            job = next(self._jobs, None)
            return None if job is None else self.workers.wait(job)
        self.top_up()
        if not self._await_entry():
            return None
        entry = self._held[0]
        if isinstance(entry, Job):
            self._ready_in_a_row = self._ready_in_a_row + 1 if self._finished(entry) else 0
            self.workers.is_ahead = self._ready_in_a_row > max(self.depth, _STEPS_TO_BE_AHEAD)
        try:
            if isinstance(entry, BaseException):
                raise entry
            value = None if entry is None else self.workers.wait(entry, deadline)
            self.ran_dry |= len(self._held) >= self.depth > 0 and self._finished(self._held[-1]) is not None
        except BaseException as error:
            # After Ctrl-C, a job that is still running can be waited for again.
            if (
                isinstance(error, Exception)
                or not isinstance(entry, Job)
                or entry.failed
                or not (entry.submitted or entry.abroad)
            ):
                self._release()
            raise
        self._release()
        self.top_up()
        return value

    def _release(self) -> None:
        with self._changed:
            if self._held:
                self._held.popleft()
            if self.depth:
                self._changed.notify_all()

    def _await_entry(self) -> bool:
        while not self._held:
            with self._changed:
                self.workers.watch()
                if self._held:
                    break
                if self._exhausted and not self._drawing:
                    return False
                if self._drawing or (self._feeding and self.depth):
                    self._changed.wait(WATCH_S)
                    continue
                self._drawing = True
            self._draw()
        return True

    @staticmethod
    def _finished(entry: Job[T] | BaseException | None) -> Job[T] | None:
        if not isinstance(entry, Job):
            return None
        job = entry.abroad[0] if entry.abroad else entry
        return job if job.done.is_set() and not job.failed else None

    def peek(self) -> T | None:
        """The next value, if it is ready."""
        job = self._finished(self._held[0]) if self._held else None
        return job.value() if job else None

    def stop(self) -> None:
        self.workers.stopping.set()
        if not self.workers.forked:
            with self._changed:
                self._changed.notify_all()
        self.workers.stop()
        self._held.clear()
