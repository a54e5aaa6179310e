"""Options that the commands which read records share."""

from typing import Annotated

from typer import Option

from stoker.errors import UsageError

Dtypes = Annotated[
    list[str] | None, Option("--dtype", metavar="FIELD=TYPE", help="Read a record's field of bytes as an array.")
]


def dtypes_of(words: list[str] | None) -> dict[str, str]:
    if odd := next((word for word in words or () if "=" not in word), None):
        raise UsageError(f"--dtype takes a field and its type, such as data=float64, not {odd!r}.")
    return {word.rpartition("=")[0]: word.rpartition("=")[2] for word in words or ()}
