"""`stoker inspect`."""

import json
import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from stoker.cli.options import Data, Eos, Flags, TextField, Tokenizer, tokenizing, with_data_flags
from stoker.errors import StokerWarning, StorageError, as_storage_error
from stoker.host.atomic import write_text

_PAGE = "inspect.html"


def with_page_name(arguments: list[str]) -> list[str]:
    """Insert the default page after a bare `--html`. Typer cannot declare an option whose value is optional."""
    if arguments[:1] != ["inspect"] or "--html" not in arguments:
        return arguments
    at = arguments.index("--html") + 1
    is_named = "".join(arguments[at : at + 1]).lower().endswith((".html", ".htm"))
    return arguments if is_named else [*arguments[:at], _PAGE, *arguments[at:]]


@with_data_flags(text=True, targets=True)
def inspect(
    data: Data,
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON.")] = False,
    html: Annotated[
        Path | None, Option(metavar="[PAGE.html]", help=f"Also write a page with a contact sheet. Default: {_PAGE}.")
    ] = None,
    pipeline: Annotated[
        str | None,
        Option(metavar="MODULE:NAME", help="Show the images after these steps: a list, or a function that gives them."),
    ] = None,
    tokenizer: Tokenizer = None,
    field: TextField = "text",
    eos: Eos = None,
    length: Annotated[int, Option(min=1, help="The tokens in a row, for the figures on padding.")] = 2048,
    *,
    flags: Flags,
) -> None:
    """Read every sample, and say what the data holds and what is wrong with it."""
    from stoker.report.data import inspection
    from stoker.sources.annotated.reporting import unreported
    from stoker.sources.arguments import options_from_flags
    from stoker.sources.opening import open_split, splits_of
    from stoker.tools.inspecting.inspection import inspect as inspected
    from stoker.tools.inspecting.sheet.contact_sheet import contact_sheet
    from stoker.tools.inspecting.sheet.pipeline import pipeline_named

    html = Path(_PAGE) if pipeline and html is None else html
    steps = pipeline_named(pipeline) if pipeline else None
    if html is not None and (html.is_dir() or not html.parent.is_dir()):
        raise StorageError(f"Cannot write the page {html}. Give --html a file in a folder that exists.")
    found, result = inspected(data, options_from_flags(flags), tokenizing(tokenizer, field, eos), length)
    print(json.dumps(result, indent=2) if as_json else inspection.text_of(result))
    if html is not None:
        images = next(iter(result["splits"].values()))["images"]
        with warnings.catch_warnings(action="ignore", category=StokerWarning), unreported():  # the result has them
            first = open_split(found, splits_of(found)[0])
        # A pipeline's own warnings are news.
        with warnings.catch_warnings(action=None if steps else "ignore", category=StokerWarning):
            sheet = images and contact_sheet(first, images, steps)
        page = inspection.page_of(result, sheet)
        with as_storage_error(f"Cannot write {html}", "Give --html another file."):
            write_text(html, page)
        print(f"\nPage: {html}", file=sys.stderr if as_json else sys.stdout)
