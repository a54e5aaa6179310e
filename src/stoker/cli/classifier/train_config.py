"""Reads the settings of `stoker train` from a `--config` file, or from a SageMaker job's hyperparameters."""

import difflib
import json
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import typer

from stoker.errors import DataError, MissingError, UsageError
from stoker.formats.text import decoded
from stoker.host.launcher import launched_rank

# What other training scripts call the same thing, in the form that `_key` gives.
_ALIASES = {
    "learningrate": "lr",
    "epoch": "epochs",
    "numepochs": "epochs",
    "maxepoch": "epochs",
    "maxepochs": "epochs",
    "epochsize": "epochs",
    "numclasses": "classes",
    "dtypes": "dtype",
    "spars": "sparsity",
    "distoption": "sync",
    "dataaugmentation": "augment",
}
_VALUES = {"sync": {"fp16": "half", "partialupdate": "partial", "sparsetopk": "topk", "sparsethreshold": "threshold"}}
_NOT_NEEDED = {
    **dict.fromkeys(
        ["numworkers", "prefetchsize", "paralleltransformcalls", "numparallelworkers"], "the loader tunes itself"
    ),
    "datasettype": "the data's layout is recognised",
    "modeldir": "the model goes to the job's model folder, or to the run folder",
    "loglevel": "there is one level of output",
}
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def _key(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a JSON or TOML file, as they are written there."""
    try:
        text, assumed = decoded(path.read_bytes())
        if assumed:
            raise ValueError("it is in another encoding")
        as_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
        content = json.loads(text, object_pairs_hook=_once_each) if as_json else tomllib.loads(text)
    except OSError as error:
        raise MissingError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except (ValueError, RecursionError) as error:
        hint = " Write a path's backslashes twice, or as /." if "escap" in str(error).lower() else ""
        raise DataError(f"{path} is neither JSON nor TOML in UTF-8: {error}.{hint} Mend it.") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} holds a {type(content).__name__}. It must map the name of each setting to its value.")
    return content


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"it has {twice} twice")
    return dict(pairs)


def as_options(values: Mapping[str, Any], origin: str, context: Any, in_job: bool = False) -> dict[str, Any]:
    """Return each value under its option's name, checked as on the command line. Errors name the `origin`."""
    options = {_key(name): name for name in context.params if name != "config"}
    found: dict[str, Any] = {}
    implied: dict[str, Any] = {}
    for name, value in values.items():
        key = _key(_ALIASES.get(_key(name), name))
        if key in _NOT_NEEDED:
            if launched_rank()[0] == 0:
                print(f"Note: {name} is not needed, since {_NOT_NEEDED[key]}.", file=sys.stderr)
        elif key == "channel" and in_job:
            found |= {} if value in (None, "", "None") else {"channel": str(value)}
        elif key == "dimension":  # of `data`, in the records of SageMaker's pipe-mode example
            if not str(value).strip().isdecimal():
                raise UsageError(f"{origin} has {name} = {value!r:.80}, and needs a whole number.")
            implied = {"dtype": ["data=float64"], "classes": 2}
        elif key not in options:
            close = difflib.get_close_matches(key, [*options, *_ALIASES], 1)
            hint = f"Did you mean {options[_key(_ALIASES.get(close[0], close[0]))]}? " if close else ""
            raise UsageError(f"{origin} has the unknown setting {name!r}. {hint}`stoker train --help` lists them all.")
        elif value not in (None, "", "None", []):
            read = _read(options[key], value, context, f"{origin} has {name} = {value!r:.80}")
            if twice := next((each for each in read if found.get(each, read[each]) != read[each]), None):
                raise UsageError(f"{origin} gives {twice} twice, with different values. Keep one.")
            found |= read
    return implied | found


def _read(option: str, value: Any, context: Any, where: str) -> dict[str, Any]:
    """Parse one value with the command's own parser, and return the options that it sets."""
    word = str(value).strip().lower()
    kind = get_type_hints(context.command.callback)[option]
    kind = next(iter(get_args(kind))) if get_origin(kind) in (Union, UnionType) else kind
    if option == "pretrained" and word not in _TRUE + _FALSE:
        return {"pretrained": True, "pretrained_name": str(value)}
    if option == "augment" and word in _TRUE + _FALSE:
        return {} if word in _TRUE else {"augment": "none"}
    if kind is bool:
        if word not in _TRUE + _FALSE:
            raise UsageError(f"{where}, and needs true or false.")
        return {option: word in _TRUE}
    if option == "dtype" and isinstance(value, Mapping):
        value = [f"{field}={name}" for field, name in value.items()]
    if isinstance(value, bool) and option in ("data", "val", "out", "weights", "root", "model"):
        raise UsageError(f"{where}, and needs a name or a path. Leave it out for the default.")
    if isinstance(value, Mapping) or (isinstance(value, list) and get_origin(kind) is not list):
        raise UsageError(f"{where}, and needs a single value.")
    # As text, so that 2.5 epochs and true for a number are refused and not rounded.
    words = [
        str(int(each) if isinstance(each, float) and each.is_integer() and abs(each) < 1e15 else each).strip()
        for each in (value if isinstance(value, list) else [value])
    ]
    if get_origin(kind) is Literal:
        words = [_VALUES.get(option, {}).get(_key(word), word.replace("_", "-"))]
    line = ["--", *words] if option == "data" else [f"--{option.replace('_', '-')}={each}" for each in words]
    try:
        return {option: context.command.make_context("train", line).params[option]}
    except typer.BadParameter as error:
        raise UsageError(f"{where}: {error.message.rstrip('.')}. Correct it.") from None
