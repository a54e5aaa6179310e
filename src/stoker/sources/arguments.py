"""Checking the arguments of `stoker.open`, and the flags of the commands that stand for them."""

import codecs
import operator
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from stoker.data.spec.arguments import one_of, whole_number
from stoker.errors import UsageError
from stoker.formats.documents import SAMPLE_BY
from stoker.sources import zips
from stoker.sources.locations import expand
from stoker.sources.options import ColumnName, Options
from stoker.sources.records.parsing import decoding_of, schema_of
from stoker.storage.remote.client import Remote


def remote_of(storage_options: Mapping[str, Any] | None, timeout: float, retries: int, local_copy: bool) -> Remote:
    """Check the arguments that say how URLs are read, and return the client that reads them so."""
    if not (isinstance(timeout, Real) and timeout > 0):
        raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    return Remote(dict(storage_options or {}), timeout, whole_number("retries", retries, 0), bool(local_copy))


def with_columns(options: Options, image: Any, label: Any, columns: Any, root: Any, encoding: Any) -> Options:
    """Check the arguments that say how a table is read, and return `options` with them added."""
    is_pattern = isinstance(label, re.Pattern)
    if is_pattern and not isinstance(label.pattern, str):
        raise UsageError(f"label takes a pattern of text, not of bytes as {label!r} is.")
    kept = _columns("columns", () if columns is None else columns)
    return replace(
        options,
        image=None if image is None else _column("image", image),
        label=None if label is None or is_pattern else _columns("label", label),
        label_pattern=label if is_pattern else None,
        columns=kept if isinstance(kept, tuple) else (kept,),
        encoding=None if encoding is None else _encoding(encoding),
        root=None if root is None else _root(root, options.remote),
    )


def with_sample_by(options: Options, sample_by: str | None) -> Options:
    """Check the argument that says how text is divided, and return `options` with it added."""
    if sample_by is None:
        return options
    if options.format not in (None, "lines"):
        raise UsageError(f"sample_by divides plain text, and format={options.format!r} is none. Leave one out.")
    return replace(options, sample_by=one_of("sample_by", sample_by, list(SAMPLE_BY)))


def _column(argument: str, value: Any) -> ColumnName:
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(f"{argument} takes the name of a column, or its number from 0, not {value!r:.80}.")
    return operator.index(value)


def _columns(argument: str, value: Any) -> ColumnName | tuple[ColumnName, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return _column(argument, value)
    return tuple(_column(argument, each) for each in value)


def _encoding(name: Any) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError):
        raise UsageError(f'encoding must be one that Python knows, such as "shift_jis", not {name!r}.') from None
    return codecs.lookup(name).name


def _root(location: Any, remote: Remote) -> Path:
    """Return the one folder that `root=` names. An archive is unpacked."""
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"root takes the path or URL of a folder, not {location!r:.80}.")
    text = os.fsdecode(location) or "."
    # Over HTTP, only a slash at its end tells a folder.
    paths = zips.as_folders(*expand(text.rstrip("/") + "/" if text.startswith("http") else text, remote))
    if len(paths) != 1 or not paths[0].is_dir():
        raise UsageError(f"root must be one folder or archive, where the table's paths start, and {text} is not.")
    return paths[0]


def options_from_flags(flags: Mapping[str, Any], mode: str = "RGB") -> Options:
    """Return the options that a command's flags, or the settings of a run, stand for. Other keys are ignored."""
    labels, tags, pattern = flags.get("label") or [], flags.get("tags"), flags.get("label_pattern")
    if sum(map(bool, (labels, tags, pattern))) > 1:
        raise UsageError("--label, --tags and --label-pattern each say where the labels are. Choose one.")
    label: Any = [tags] if tags else labels[0] if len(labels) == 1 else labels or None
    try:
        label = re.compile(pattern) if pattern else () if label == "" else label
    except re.error as error:
        raise UsageError(f"--label-pattern {pattern} is no regular expression: {error}. Mend it.") from None
    given = {name: flags.get(name) or None for name in ("format", "image", "columns", "encoding", "bits", "dtypes")}
    schema, decoding = schema_of(given["dtypes"], None, None), decoding_of(mode, exif=True, bits=given["bits"])
    options = with_sample_by(Options(given["format"], schema=schema, decoding=decoding), flags.get("sample_by"))
    return with_columns(options, given["image"], label, given["columns"], flags.get("image_root"), given["encoding"])
