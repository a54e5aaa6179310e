"""The arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from stoker.errors import UsageError

if TYPE_CHECKING:
    from stoker.text import Tokenize

Data = Annotated[list[str], Argument(metavar="DATA...", help="Whatever stoker.open takes. Several are joined.")]
OnError = Annotated[Literal["raise", "skip"], Option(help="skip leaves unreadable samples out, up to 1%.")]

# For the commands that use a trained model.
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run folder of stoker train, or its model.pt.")]
OwnModel = Annotated[
    str | None, Option("--model", metavar="MODULE:CALLABLE", help="For a model of your own, which no file may choose.")
]
Device = Annotated[str | None, Option(metavar="NAME", help="Default: cuda, else mps, else cpu.")]
BatchSize = Annotated[int, Option(min=1, help="Samples in one pass of the model.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

# For text.
Tokenizer = Annotated[str | None, Option(metavar="NAME", help="Tokenise text with this, as text.Tokenize does.")]
TextField = Annotated[str, Option("--field", metavar="NAME", help="The field of text.")]
Eos = Annotated[str | None, Option(metavar="TOKEN", help="The token to append to each document, or its id.")]

# How to read DATA.
Format = Annotated[str | None, Option("--format", metavar="NAME", help="As for stoker.open. Default: recognised.")]
Image = Annotated[str | None, Option(metavar="COLUMN", help="A table's column of images, by name or number from 0.")]
Label = Annotated[list[str] | None, Option(metavar="COLUMN", help='Its labels. Repeat it for a vector; "" for none.')]
LabelPattern = Annotated[str | None, Option(metavar="REGEX", help="Its group in an image's path is the label.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of text that is not Unicode, such as shift_jis.")]
Bits = Annotated[int | None, Option(min=1, help="How many bits the values of 16-bit images use, such as 12.")]
Dtypes = Annotated[
    list[str] | None, Option(metavar="FIELD=TYPE", help="Read a field of bytes as an array, or a column as this type.")
]
# By the names of their parameters. `sources.arguments.options_from_flags` gives them their meaning.
_FLAGS = {
    "format": Format,
    "data_format": Annotated[str | None, Option(metavar="NAME", help="Of DATA, as stoker.open's format.")],
    "image": Image,
    "label": Label,
    "tags": Annotated[str | None, Option(metavar="COLUMN", help="A column with several labels in each cell.")],
    "label_pattern": LabelPattern,
    "columns": Annotated[
        list[str] | None, Option("--column", "--columns", metavar="COLUMN", help="A further column to keep. Repeat it.")
    ],
    "image_root": Annotated[
        str | None, Option("--image-root", "--root", metavar="DIR", help="Where a table's paths start.")
    ],
    "encoding": Encoding,
    "bits": Bits,
    "dtype": Dtypes,
    "sample_by": Annotated[
        Literal["line", "paragraph", "document"] | None, Option(help="What a sample of plain text is. Default: line.")
    ],
    "task": Annotated[
        Literal["detection", "instances", "keypoints", "segmentation"] | None,
        Option(help="The targets to read, as for stoker.open. Default: the cheapest."),
    ],
}
Flags = dict[str, Any]


def with_data_flags(
    *left_out: str, text: bool = False, targets: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags on how to read DATA, less `left_out`. It receives those used as the dict `flags`.

    Only a command that reads `text`, or `targets`, gets the flag for that.
    """
    left_out += () if text else ("sample_by",)
    left_out += () if targets else ("task",)
    names = [name for name in _FLAGS if name not in left_out and (name != "data_format" or "format" in left_out)]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            flags = {name: value for name in names if (value := arguments.pop(name)) not in (None, [], ())}
            flags |= {"format": flags.pop("data_format")} if "data_format" in flags else {}
            command(**arguments, flags=with_dtypes(flags))

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "flags"]
        added = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_FLAGS[n]) for n in names
        ]
        with_flags.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return with_flags

    return decorate


def tokenizing(tokenizer: str | None, field: str, eos: str | None) -> "Tokenize | None":
    """Return the step that the flags of a command stand for."""
    from stoker.text import Tokenize

    if tokenizer is None and (eos is not None or field != "text"):
        raise UsageError("--field and --eos say how text is tokenised. Name the tokenizer with --tokenizer.")
    return None if tokenizer is None else Tokenize(tokenizer, field, int(eos) if eos and eos.isdecimal() else eos)


def with_dtypes(flags: Mapping[str, Any]) -> Flags:
    """Return the flags, with the words of `--dtype` parsed into the dict `dtypes`."""
    words = flags.get("dtype") or ()
    if odd := next((word for word in words if "=" not in word), None):
        raise UsageError(f"--dtype takes a field and its type, such as data=float64, not {odd!r}.")
    dtypes = {word.rpartition("=")[0]: word.rpartition("=")[2] for word in words}
    return {name: value for name, value in flags.items() if name != "dtype"} | ({"dtypes": dtypes} if dtypes else {})
