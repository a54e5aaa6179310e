"""Shows the progress of work that goes through all of a dataset."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_PLAIN_LINE_S = 10.0


@contextlib.contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts samples. They show as a bar on a terminal, and as occasional lines elsewhere."""
    from rich.console import Console
    from rich.progress import Progress

    console, done, shown = Console(stderr=True), 0, time.monotonic()

    def advance(samples: int) -> None:
        nonlocal done, shown
        done += samples
        bar.update(task, completed=done)
        if not console.is_interactive and time.monotonic() - shown > _PLAIN_LINE_S:
            shown = time.monotonic()
            print(f"{title}: {done:,}{f' of {total:,}' if total else ''}", file=sys.stderr, flush=True)

    with Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task(title, total=total)
        yield advance
