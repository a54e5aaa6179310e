"""Which paths are files of tokens, and the dataset that they make."""

import contextlib
import os
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from stoker.data import subsets
from stoker.data.spec.packing import IDS
from stoker.data.spec.recipe import Recipe
from stoker.errors import DataError, StokerError, UsageError, warn
from stoker.formats import tokens
from stoker.formats.tokens import Flat, MegatronIndex
from stoker.sources.collection import Collection, split_order
from stoker.sources.layout import split_in
from stoker.sources.options import Options
from stoker.sources.records.shard import framing_of
from stoker.sources.tokens.files import TokenFile, TokenFiles
from stoker.storage.files import entries, is_there, is_visible, may_list, printable, read_range, reading, version_of
from stoker.storage.remote.client import Url

FORMAT = "tokens"
_FLAT_SUFFIXES = ".bin", ".npy", ".tokens", ".tok", ".dat", ".ds", ".raw"
ADVICE = 'If it holds token ids, say their type, as in dtypes={"input_ids": "uint16"} (--dtype input_ids=uint16).'


def with_suffix(location: str) -> str:
    """Return the `.idx` of a local pair that is named by its prefix, as Megatron names it. Anything else stays."""
    path = os.path.expanduser(location)
    return f"{location}.idx" if not os.path.exists(path) and os.path.isfile(f"{path}.idx") else location


def _head(path: Path) -> bytes:
    with reading(path):
        return read_range(path, 0, size) if (size := min(version_of(path)[0], tokens.HEAD_BYTES)) else b""


def _index_beside(path: Path) -> Path | None:
    """Return the Megatron index of the pair that this file belongs to, if it does."""
    if path.suffix not in (".bin", ".idx") or not is_there(index := path.with_name(f"{path.name[:-4]}.idx")):
        return None
    return index if _head(index).startswith(tokens.MEGATRON_MAGIC) else None


def _file_at(path: Path, options: Options, is_named: bool) -> TokenFile | None:
    given, is_said = options.schema.dtypes.get(IDS), options.format == FORMAT
    is_said |= options.schema.names == {IDS} and given is not None
    if (index := _index_beside(path)) is not None:
        if not is_there(data := path.with_name(f"{path.name[:-4]}.bin")):
            raise DataError(f"{printable(index)} is a Megatron index, and {data.name} is not beside it. Put it there.")
        data, index = (
            each.local() if isinstance(each, Url) and each.remote.local_copy else each for each in (data, index)
        )
        with reading(index):
            dtype = MegatronIndex(partial(read_range, index), version_of(index)[0]).dtype
            if (size := version_of(data)[0]) % dtype.itemsize:
                raise DataError(f"its .bin has {size:,} bytes, which are no whole number of {dtype}. Fetch it again.")
        tokens.require_type(dtype, given)
        if options.eos is not None or options.schema.shapes:
            raise UsageError(f"{printable(index)} says where documents end. Leave out eos= and shapes=.")
        return TokenFile(data, Flat(dtype, 0, size // dtype.itemsize), index)
    may_be = path.suffix.lower() in _FLAT_SUFFIXES or (is_named and options.format == FORMAT)
    if not (may_be and (is_said or is_named) and path.is_file()):
        return None
    head = _head(path)
    if options.format != FORMAT and framing_of(head) in ("tfrecord", "recordio", "webdataset"):
        return None
    if given is not None and given.kind not in "iu":
        raise UsageError(f'Token ids are whole numbers, such as "uint16", not {given}. Mend dtypes=.')
    with contextlib.nullcontext() if is_said else contextlib.suppress(StokerError), reading(path):
        flat = tokens.flat_of(head, version_of(path)[0], given)
        if flat is None and is_said:
            raise DataError(f"it has no header. {ADVICE}")
        if flat is not None and (is_said or flat.width is None):
            return _flat_file(path, flat, head, options)
    return None


def _flat_file(path: Path, flat: Flat, head: bytes, options: Options) -> TokenFile:
    if not flat.start and options.format is None and (doubt := tokens.doubt_about_type(head, flat.dtype)):
        warn(
            f'{printable(path)} is read as {flat.dtype}, but {doubt}. Mend dtypes=, or confirm it with format="tokens".'
        )
    shape = options.schema.shapes.get(IDS)
    if shape is not None and (len(shape) != 1 or shape[0] < 1 or flat.width not in (None, shape[0])):
        raise UsageError(f"shapes= gives the tokens in each sample of {printable(path)}, and cannot be {shape}.")
    path = path.local() if isinstance(path, Url) and path.remote.local_copy else path
    return TokenFile(path, flat._replace(width=shape[0]) if shape else flat, eos=options.eos)


def among(paths: Sequence[Path], options: Options, by_pattern: bool) -> tuple[list[TokenFile], list[Collection]]:
    """Return the files of tokens among these paths, and the datasets of the folders that hold such files."""
    if options.format not in (None, FORMAT) or options.raw or options.names_columns:
        return [], []
    are_files = {path: (by_pattern and bool(path.suffix)) or not path.is_dir() for path in paths}
    folders = [each for path in paths if not are_files[path] and (each := _in_folder(path, options))]
    found = {path: _file_at(path, options, not by_pattern) for path in paths if are_files[path]}
    files = list(dict.fromkeys(filter(None, found.values())))
    if (files or folders) and not by_pattern and (len(folders) + sum(map(bool, found.values())) < len(paths)):
        raise DataError(f"Only some of {printable(paths[0])} and the paths with it hold tokens. Open the others apart.")
    if len({split_in(file.path.name) for file in files} - {None}) > 1 and by_pattern:
        warn(f"The pattern that matches {printable(paths[0])} joins several splits. Narrow it, or open their folder.")
    return files, folders


def _in_folder(folder: Path, options: Options) -> Collection | None:
    names = _names_in(folder)
    if options.format is None and IDS not in options.schema.dtypes:  # only pairs can be known
        indexes = {name for name in names if name.endswith(".idx")}
        names = [name for name in names if name.endswith(".bin") and f"{name[:-4]}.idx" in indexes]
    by_split: dict[str, dict[TokenFile, None]] = {}
    for name in names:
        if (file := _file_at(folder / name, options, is_named=False)) is not None:
            by_split.setdefault(split_in(name) or "train", {})[file] = None
    splits = {split: partial(_recipe, list(by_split[split])) for split in sorted(by_split, key=split_order)}
    return Collection(printable(folder), dict(splits), is_records=True, layout=FORMAT) if splits else None


def _names_in(folder: Path) -> list[str]:
    """Return the names that files of tokens may have. A folder of a million images is not sorted for that."""
    if not may_list(folder):
        return []
    names = entries(folder)[1] if isinstance(folder, Url) else os.listdir(folder)
    return sorted(name for name in names if name.endswith((*_FLAT_SUFFIXES, ".idx")) and is_visible(name))


def from_files(files: Sequence[TokenFile]) -> Collection:
    """Return the one dataset of these files."""
    return Collection(printable(files[0].path), {"train": partial(_recipe, files)}, is_records=True, layout=FORMAT)


def _recipe(files: Sequence[TokenFile]) -> Recipe:
    parts = [Recipe(TokenFiles(list(alike))) for _, alike in groupby(files, lambda file: file.flat.dtype)]
    return parts[0] if len(parts) == 1 else subsets.joined(parts)
