"""`stoker compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option


def compare(
    first: Annotated[Path, Argument(metavar="RUN", help="The run before the change.")],
    second: Annotated[Path, Argument(metavar="RUN", help="The run after it.")],
    fail_over: Annotated[
        float | None, Option(metavar="PERCENT", min=0, help="Exit with 1 if the second is slower by more, or failed.")
    ] = None,
) -> None:
    """Show what changed between two runs."""
    from stoker.report import comparison
    from stoker.report.files import summary_of

    before, after = summary_of(first), summary_of(second)
    print(comparison.describe(before, after))
    measure, change = comparison.slowdown(before, after)
    if fail_over is not None and after["exit_code"]:  # a crash is quick, and must not pass for a gain
        print(f"\nFailed: the second run ended with code {after['exit_code']}.")
        raise Exit(1)
    if fail_over is not None and 100 * change > fail_over:
        print(f"\nFailed: the {measure} grew by {change:.1%}, and {fail_over:g}% is allowed.")
        raise Exit(1)
