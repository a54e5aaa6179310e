"""The `stoker` command. Each subcommand is a function that parses, calls and prints."""

import io
import sys
import warnings
from functools import partial
from typing import Annotated, Any

import typer

import stoker
from stoker.cli import (
    bench,
    compare,
    inspect,
    pack,
    pipe,
    prepare,
    profile,
    report,
    run,
    script,
    tune,
    watch,
)
from stoker.cli.classifier import evaluate, predict, train
from stoker.errors import StokerError, StokerWarning

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings=script.PARSING)(profile.profile)
app.command(context_settings=script.PARSING)(tune.tune)
app.command(context_settings=script.PARSING)(run.run)
app.command()(report.report)
app.command()(watch.watch)
app.command()(compare.compare)
app.command()(inspect.inspect)
app.command()(bench.bench)
app.command()(prepare.index)
app.command()(prepare.warm)
app.command()(pack.pack)
app.command()(pipe.pipe)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(predict.predict)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stoker {stoker.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Stoker keeps machine-learning training fed."""


def _show_warning(usual: Any, shown: set[str], message: Warning | str, category: type[Warning], *where: Any) -> None:
    """Print each of our own warnings once and as one line, since a command has no line of the user's to point at."""
    if not issubclass(category, StokerWarning):
        usual(message, category, *where)
    elif str(message) not in shown:
        from stoker.report.terminal import visible

        shown.add(str(message))
        print(visible(f"warning: {message}"), file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name must not end a command, whatever the terminal
    arguments = inspect.with_page_name(train.without_hyperparameters(sys.argv[1:]))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, warnings.showwarning, set())
            app(train.with_pretrained_name(arguments) if arguments[:1] == ["train"] else arguments, prog_name="stoker")
    except StokerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
