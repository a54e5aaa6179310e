"""Parquet and Arrow files with any columns, as a source whose samples are their rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from stoker.data.chunk import Chunk, Rows
from stoker.data.source import Classes, value_at
from stoker.data.spec import tables
from stoker.data.spec.sources import Records
from stoker.errors import DataError, UsageError
from stoker.formats.fields import Schema
from stoker.kernels.array_types import Indices
from stoker.sources.collection import row_name
from stoker.sources.parquet.arrow_files import ArrowFile, import_arrow
from stoker.sources.parquet.columns import Header
from stoker.sources.parquet.in_place import RowReader
from stoker.sources.records.shard import Shard
from stoker.sources.records.sources import note_files
from stoker.storage.files import version_of

_USUAL_RATIO = 2


class TableRows(Records):
    """The columns `names` of some files. `label`, if it is set, has a further field for each row."""

    names_itself = True

    def __init__(self, headers: Sequence[Header], names: list[str], declared: Schema) -> None:
        files = [header.file for header in headers]
        self._names, self._declared = names, declared
        self._partitions = {n: [h.partitions[n] for h in headers] for n in names if n in headers[0].partitions}
        stored = [name for name in names if name not in self._partitions]
        schema = _common_schema(files, stored)
        self._schema: bytes = schema.serialize().to_pybytes()  # as bytes, it has a fingerprint
        self._are_alike = all(_selected(file, stored).equals(schema) for file in files)
        self._is_arrow = [file.is_arrow for file in files]
        self._reader = RowReader(files, stored or files[0].schema.names[:1])
        self.shards = [Shard(file.path, file.name, *version_of(file.path), "parquet", None) for file in files]
        self.counts = self._reader.counts
        self.record_bytes = 1 + _USUAL_RATIO * sum(shard.size for shard in self.shards) // max(1, len(self))
        self.label: Any = None
        self.classes: Classes | None = tuple(headers[0].classes_of("label") or ()) or None if "label" in names else None

    def __len__(self) -> int:
        return self._reader.firsts[-1]

    def name(self, index: int) -> str:
        file = self._reader.file_of(index)
        return row_name("row", [self.shards[file].name], [self._reader.firsts[file]], index)

    def labels(self) -> Indices | None:
        labels = self.label
        if labels is None and "label" in self._names and "label" not in self._partitions:
            files = [ArrowFile(shard.path) for shard in self.shards]
            if all(import_arrow().types.is_integer(file.schema.field("label").type) for file in files):
                labels = np.array([value for file in files for value in file.values("label")])
        is_known = labels is not None and labels.ndim == 1 and labels.dtype.kind in "iu"
        return labels.astype(np.int64) if is_known else None

    def load(self, chunk: Chunk) -> None:
        """Give the chunk a column for each field."""
        note_files(chunk, self.shards, np.searchsorted(self._reader.firsts, chunk.indices, "right") - 1)
        parts = self._parts(chunk)
        chunk.sweep()
        if parts:
            table, rows = import_arrow().Table.from_batches(parts), np.arange(len(chunk))
            for name in self._names:
                values = self._partition(name, chunk) if name in self._partitions else _values(table[name], chunk)
                if name in self._declared.names:
                    values = chunk.each("reading", partial(self._as_declared, name, values))
                chunk.table[name] = Rows(values, rows)
            if self.label is not None:
                chunk.table["label"] = Rows(self.label, chunk.indices)
        chunk.clock.lap("read", len(chunk))

    def _parts(self, chunk: Chunk) -> list[Any]:
        """Return record batches with the chunk's rows, in order. Rows that cannot be read are bad samples."""
        indices, reader, parts = chunk.indices, self._reader, list[Any]()
        edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
        for i, end in pairwise(edges):
            while i < end:
                chunk.task.check()
                index = int(indices[i])
                try:
                    batch, first, length = reader.at(index)
                except DataError as error:  # nothing after it in its row group can be reached
                    count = min(reader.group_around(index).stop - index, end - i)
                    for bad in range(i, i + count):
                        chunk.fail(bad, "reading", error)
                else:
                    parts += self._sound(batch.slice(first, count := min(length, end - i)), chunk, i)
                    reader.pieces.count_served(count, count)
                i += count
        return parts

    def _sound(self, batch: Any, chunk: Chunk, i: int) -> list[Any]:
        """Return the rows of a batch that begins with the chunk's sample i, less those that are bad."""
        try:
            return [self._conformed(batch, int(chunk.indices[i]))]
        except DataError as error:
            if len(batch) == 1:
                chunk.fail(i, "reading", error)
                return []
        return [part for row in range(len(batch)) for part in self._sound(batch.slice(row, 1), chunk, i + row)]

    def _conformed(self, batch: Any, index: int) -> Any:
        """Return rows in the types that all files share. Arrow files are checked, since nothing has decoded them."""
        arrow, file = import_arrow(), self._reader.file_of(index)
        try:
            if self._is_arrow[file]:
                batch.validate(full=True)
            if self._are_alike:
                return batch
            schema = arrow.ipc.read_schema(arrow.py_buffer(self._schema))
            return arrow.record_batch([batch[each.name].cast(each.type) for each in schema], schema=schema)
        except arrow.ArrowException as error:
            raise DataError(f"it is damaged ({error}). Fetch or write the file again.") from error

    def _partition(self, name: str, chunk: Chunk) -> list[Any]:
        return [self._partitions[name][self._reader.file_of(index)] for index in chunk.indices.tolist()]

    def _as_declared(self, name: str, values: Any, i: int) -> Any:
        """Return one value as `dtypes`, `shapes` and `defaults` have it."""
        value, declared = value_at(values, i), self._declared
        if value is None:
            return declared.if_absent(name, getattr(values, "dtype", None)) if name in declared.defaults else None
        if isinstance(value, np.ndarray | np.generic):  # this way refuses a number that the type cannot hold
            return declared.shaped(name, np.asarray(value)) if name in {*declared.dtypes, *declared.shapes} else value
        return declared.converted(name, value)


def _selected(file: ArrowFile, names: list[str]) -> Any:
    """Return the schema of these columns of a file."""
    counts = Counter(file.schema.names)
    if name := next((name for name in names if counts[name] != 1), None):
        raise DataError(
            f"{file.name} has {counts[name] or 'no'} column{'s' * bool(counts[name])} named {name!r}. Choose columns "
            "that every file has once with columns= (--column), or open the files that belong together by a pattern."
        )
    return import_arrow().schema([file.schema.field(name) for name in names])


def _common_schema(files: Sequence[ArrowFile], names: list[str]) -> Any:
    """Return the types that hold the values of all files, as int64 does where some have int32 and others only nulls."""
    arrow, common = import_arrow(), _selected(files[0], names)
    for file in files[1:]:
        try:
            common = arrow.unify_schemas([common, _selected(file, names)], promote_options="permissive")
        except arrow.ArrowException as error:
            raise DataError(
                f"The columns of {file.name} do not fit those of {files[0].name}: {error}. Leave that one out with "
                "columns= (--column), or open the files that belong together by a pattern."
            ) from None
    return common


def _values(column: Any, chunk: Chunk) -> Any:
    """Return a column's values. One that Python cannot hold, such as text that is not UTF-8, is a bad sample."""
    convert = _converter(column.type)
    try:
        return convert(column)
    except (ValueError, OverflowError, KeyError, import_arrow().ArrowException):
        return chunk.each("reading", lambda i: _one_value(convert, column.slice(i, 1)))


def _one_value(convert: Callable[[Any], Any], cell: Any) -> Any:
    try:
        return value_at(convert(cell), 0)
    except (ValueError, OverflowError, KeyError, import_arrow().ArrowException) as error:
        raise DataError(f"its {cell.type} cannot be read ({error}). Mend it, or leave it out with columns=.") from None


def _converter(kind: Any) -> Callable[[Any], Any]:
    """Return what converts a column of this type. A value's form never depends on the rows that are read with it."""
    arrow = import_arrow()
    types = arrow.types
    if types.is_dictionary(kind):
        return lambda column: _converter(kind.value_type)(column.cast(kind.value_type))
    if _is_number(kind):
        return _numbers
    if isinstance(kind, arrow.FixedShapeTensorType):
        return lambda column: [cell.to_numpy().copy() if cell.is_valid else None for cell in column]
    if isinstance(kind, arrow.BaseExtensionType):  # as Hugging Face's Array2D is, once that library is imported
        return lambda column: _converter(kind.storage_type)(column.combine_chunks().storage)
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and _is_number(kind.value_type):
        return _lists_of_numbers
    return tables.values_of if is_list else lambda column: column.to_pylist()


def _is_number(kind: Any) -> bool:
    types = import_arrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _numbers(column: Any) -> Any:
    if not column.null_count:
        return column.to_numpy(zero_copy_only=False)
    present = column.drop_null().to_numpy(zero_copy_only=False)
    values = (value_at(present, i) for i in range(len(present)))
    return [None if is_null else next(values) for is_null in column.is_null().to_pylist()]


def _lists_of_numbers(column: Any) -> Any:
    """Return an array for each list, without a Python object for each number. One that holds a null stays a list."""
    lists = column.combine_chunks() if hasattr(column, "chunks") else column
    if lists.null_count or (flat := lists.flatten()).null_count:
        return tables.values_of(column)
    ends = np.cumsum(import_arrow().compute.list_value_length(lists).to_numpy()).tolist()
    values = flat.to_numpy(zero_copy_only=False)
    return [values[start:end].copy() for start, end in pairwise([0, *ends])]


def chosen_columns(header: Header, kept: list[str], labels: list[str], declared: Schema) -> list[str]:
    """Return the columns that become fields: those of `columns=`, or else all but the labels."""
    if not header.file.schema.names:
        raise DataError(f"{header.file.name} has no columns. Fetch or write it again.")
    names = list(dict.fromkeys(kept)) or [name for name in header.names if name not in labels]
    if labels and "label" in names:
        raise UsageError(
            f"{header.file.name} has a column 'label', and label= makes a field of that name. Choose the other "
            "columns with columns= (--column)."
        )
    if unknown := sorted(declared.names - {*names, *["label"] * bool(labels)}):
        raise UsageError(f"{header.file.name} has no field {unknown[0]!r}. Check dtypes=, shapes= and defaults=.")
    return names
