"""All of the loader's concurrency: the threads that run tasks, and the one that keeps them supplied."""

import contextlib
import inspect
import logging
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from stoker.data.clock import Clock, Ledger
from stoker.errors import StokerError

T = TypeVar("T")
TAKING_TURNS = "waiting for a turn"
_WATCH_S = 0.1  # how often a wait looks at its peer
_SHUTDOWN_S = 5.0
_PREFETCH_BYTES = 128 << 20


class Cancelled(BaseException):
    """Unwinds a task whose result is no longer wanted. Not an Exception, so it is no bad sample."""


class Guard:
    """Lets one call at a time into a user's function or source, whichever loader makes it.

    A validation loader often calls the same function, or reads the same file handle, as the training
    loader that is prefetching beside it.
    """

    _known: ClassVar["weakref.WeakValueDictionary[int, Guard]"] = weakref.WeakValueDictionary()

    def __init__(self, guarded: object) -> None:
        self._guarded = guarded  # keeps its id from being reused
        self.lock = threading.RLock()

    @classmethod
    def of(cls, code: object) -> "Guard":
        code = getattr(code, "func", code)  # functools.partial
        code = code.__self__ if inspect.ismethod(code) else code
        return cls._known.setdefault(id(code), cls(code))

    @classmethod
    def reset_all(cls) -> None:
        for guard in list(cls._known.values()):
            guard.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Guard.reset_all)


class Task:
    """What a task has while it runs: a clock, word of whether to stop, and its turn at users' code."""

    def __init__(self, workers: "Workers") -> None:
        self.clock = Clock()
        self._workers = workers

    def check(self) -> None:
        if self._workers.stopping.is_set():
            raise Cancelled

    @contextlib.contextmanager
    def turn(self, guard: Guard | None) -> Iterator[None]:
        """Exclude this loader's other guarded code, which may share state with it. None is thread-safe."""
        with contextlib.ExitStack() as held:
            for lock in (self._workers.users_code, guard.lock) if guard else ():
                if not lock.acquire(blocking=False):
                    while not lock.acquire(timeout=_WATCH_S):
                        self.check()
                    self.clock.lap(TAKING_TURNS, 0)
                held.callback(lock.release)
            yield


class Job(Generic[T]):
    """Tasks that may run in any order; whichever ends last calls `finish` with all results, in order."""

    def __init__(self, tasks: Sequence[Callable[[Task], Any]], finish: Callable[[list[Any], Task], T]) -> None:
        self.task_count = len(tasks)
        self._tasks, self._finish = tasks, finish
        self._results: list[Any] = [None] * len(tasks)
        self._errors: dict[int, BaseException] = {}
        self._left = len(tasks)
        self._lock = threading.Lock()
        self.done = threading.Event()

    def run(self, number: int, task: Task, ledger: Ledger) -> None:
        try:
            self._results[number] = self._tasks[number](task)
        except BaseException as error:
            self._errors[number] = error
        with self._lock:
            self._left -= 1
            last = self._left == 0
        if last and not self._errors:
            try:
                self._value = self._finish(self._results, task)
            except BaseException as error:
                self._errors[number] = error
        ledger.add(task.clock)
        if last:
            del self._tasks, self._finish, self._results  # they hold the batch, which is now the user's
            self.done.set()

    @property
    def failed(self) -> bool:
        return bool(self._errors)

    def value(self) -> T:
        if self._errors:
            raise self._errors[min(self._errors)]
        return self._value


class Workers:
    """Threads that take tasks from one queue, oldest first. With none, a job runs when it is waited for."""

    def __init__(self, count: int, ledger: Ledger) -> None:
        self.count, self.ledger = count, ledger
        self.stopping = threading.Event()
        self.users_code = threading.RLock()
        self._tasks: queue.SimpleQueue[tuple[Job[Any], int] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._process = os.getpid()

    def _spawn(self, name: str, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name=f"stoker-{name}", daemon=True)
        self._threads.append(thread)
        thread.start()

    def start(self, feed: Callable[[], None]) -> None:
        for number in range(self.count):
            self._spawn(f"worker-{number}", self._work)
        self._spawn("feeder", feed)

    def _work(self) -> None:
        while (entry := self._tasks.get()) is not None and not self.stopping.is_set():
            entry[0].run(entry[1], Task(self), self.ledger)
            del entry

    def submit(self, job: Job[T]) -> Job[T]:
        for number in range(job.task_count if self.count else 0):
            self._tasks.put((job, number))
        return job

    def wait(self, job: Job[T]) -> T:
        for number in range(0 if self.count else job.task_count):
            job.run(number, Task(self), self.ledger)
            if job.failed:  # perhaps by Ctrl-C, which must not wait for the other tasks
                return job.value()
        while not job.done.wait(_WATCH_S):
            self.watch()
        return job.value()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def watch(self) -> None:
        if self.stopping.is_set():
            raise Cancelled
        if self.forked:
            raise StokerError("This epoch began before a fork, which copies no threads. Begin a new one.")

    def stop(self) -> None:
        self.stopping.set()
        if self.forked:
            return
        for _ in range(self.count):
            self._tasks.put(None)
        deadline = time.monotonic() + _SHUTDOWN_S
        for thread in self._threads:
            if thread is threading.current_thread() or thread.ident is None:
                continue
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                logging.getLogger("stoker").warning(
                    "%s is still inside a call after %g s. It will end when that returns.",
                    thread.name,
                    _SHUTDOWN_S,
                )


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


S = TypeVar("S", bound=Sized)


class Prefetcher(Generic[S]):
    """Runs `jobs` ahead of the consumer and returns their values in order. None passes straight through.

    As many jobs are held as fit `_PREFETCH_BYTES`, but no more than the workers can use and at least two.
    Until the first is delivered its size is unknown, so only those two are started.
    """

    def __init__(self, jobs: Iterator[Job[S] | None], workers: Workers) -> None:
        self.workers, self.depth = workers, 2
        self._jobs = jobs
        self._held: deque[Job[S] | BaseException | None] = deque()
        self._changed = threading.Condition()
        self._largest = 0

    def start(self) -> None:
        if self.workers.count:
            self.workers.start(self._feed)

    def _feed(self) -> None:
        try:
            for job in self._jobs:
                self._hold(job and self.workers.submit(job))
                del job
                with self._changed:
                    while len(self._held) >= self.depth and not self.workers.stopping.is_set():
                        self._changed.wait()
                self.workers.watch()
        except BaseException as error:
            self._hold(error)

    def _hold(self, entry: Job[S] | BaseException | None) -> None:
        with self._changed:
            self._held.append(entry)
            self._changed.notify_all()

    def get(self) -> S | None:
        if not self.workers.count:
            job = next(self._jobs)
            return None if job is None else self.workers.wait(job)
        with self._changed:
            while not self._held:
                self.workers.watch()
                self._changed.wait(_WATCH_S)
            entry = self._held[0]
        if isinstance(entry, BaseException):
            raise entry
        value = None if entry is None else self.workers.wait(entry)
        with self._changed:
            self._held.popleft()
            if value is not None and value.nbytes > self._largest:
                self._largest = value.nbytes
                self.depth = max(2, min(_PREFETCH_BYTES // value.nbytes, 2 * self.workers.count + 4))
            self._changed.notify_all()
        return value

    def peek(self) -> S | None:
        """The next value, if it is ready."""
        entry = self._held[0] if self._held else None
        return entry.value() if isinstance(entry, Job) and entry.done.is_set() and not entry.failed else None

    def stop(self) -> None:
        self.workers.stopping.set()
        if not self.workers.forked:
            with self._changed:
                self._changed.notify_all()
        self.workers.stop()
        self._held.clear()
