"""An epoch's progress: a bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_REDRAW_S, _PLAIN_LINE_S = 0.25, 15.0


class EpochProgress:
    def __init__(self, title: str, steps: int | None, steps_after: int) -> None:
        """`steps_after` are those of later epochs, which the time left includes."""
        self._title, self._steps, self._steps_after = title, steps, steps_after
        self._start = self._shown = time.perf_counter()
        self._done = self._samples = 0
        self.waited_s = 0.0
        console = Console(stderr=True)
        self._bar: Progress | None = None
        if console.is_interactive:
            columns = TextColumn(title), BarColumn(bar_width=None), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
            self._task = self._bar.add_task("", total=steps)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, samples: int, waited_s: float, loss: Callable[[], float]) -> None:
        """`loss` is called only to draw, because reading it makes the host wait for the device."""
        self._done, self._samples, self.waited_s = (
            self._done + 1,
            self._samples + samples,
            self.waited_s + waited_s,
        )
        now = time.perf_counter()
        if now - self._shown < (_REDRAW_S if self._bar else _PLAIN_LINE_S):
            return
        self._shown, elapsed = now, now - self._start
        text = f"{self._done}/{self._steps or '?'}  loss {loss():.3f}  {self.pace()}"
        if self._steps:
            left_s = elapsed / self._done * (self._steps - self._done + self._steps_after)
            text += f"  ETA {timedelta(seconds=round(left_s))}"
        if self._bar:
            self._bar.update(self._task, completed=self._done, description=text, refresh=True)
        else:
            print(f"{self._title}  {text}", file=sys.stderr, flush=True)

    def pace(self) -> str:
        elapsed = time.perf_counter() - self._start
        return f"{self._samples / elapsed:,.0f} img/s  data wait {self.waited_s / elapsed:.0%}"
