"""Shows the progress of work that goes through all of a dataset."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

_PLAIN_LINE_S = 10.0


@contextlib.contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts samples. They show as a bar on a terminal, and as occasional lines elsewhere."""
    if sys.stderr is not None and sys.stderr.isatty():  # Rich takes a twentieth of a second to import
        from rich.console import Console
        from rich.progress import Progress

        if (console := Console(stderr=True)).is_interactive:
            with Progress(console=console, transient=True) as bar:
                yield partial(bar.advance, bar.add_task(title, total=total))
            return
    done, shown = 0, time.monotonic()

    def advance(samples: int) -> None:
        nonlocal done, shown
        done += samples
        if time.monotonic() - shown > _PLAIN_LINE_S:
            shown = time.monotonic()
            print(f"{title}: {done:,}{f' of {total:,}' if total else ''}", file=sys.stderr, flush=True)

    yield advance
