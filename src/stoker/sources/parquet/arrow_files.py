"""Parquet and Arrow files, read by column. The small columns of a remote file are kept in the cache folder."""

import contextlib
import io
import os
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from stoker.errors import DataError, MissingExtraError, StorageError
from stoker.host.atomic import replacing
from stoker.storage.cache import cache_folder, cache_key
from stoker.storage.files import printable, reading, version_of
from stoker.storage.remote.client import Url
from stoker.storage.remote.remote_file import RangeFile

_END_OF_STREAM = b"\xff" * 4 + bytes(4)
_ROWS_AT_ONCE = 64
_LARGE_BYTES = 16 << 20
_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 1 << 20, 8 << 20  # for each column, which is otherwise read whole


def import_arrow() -> Any:
    """Import and return PyArrow, or raise `MissingExtraError`."""
    try:
        import pyarrow
        import pyarrow.compute
        import pyarrow.ipc
        import pyarrow.parquet
    except ModuleNotFoundError as error:
        raise MissingExtraError.of("Reading Parquet", "PyArrow", "parquet") from error
    return pyarrow


@contextlib.contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn the errors of Arrow's readers into ours, which name the file."""
    with reading(path):
        try:
            yield
        except (import_arrow().ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, StorageError) or getattr(error, "errno", None):
                raise
            raise DataError(f"it is cut off or damaged ({str(error).strip()}). Fetch it again.") from error


def parquet_reader(file: Any, is_remote: bool) -> Any:
    """Return a reader of an open Parquet file. Its memory does not grow with the size of a row group."""
    size = _REMOTE_BUFFER_BYTES if is_remote else _BUFFER_BYTES
    return import_arrow().parquet.ParquetFile(file, buffer_size=size, pre_buffer=False, page_checksum_verification=True)


def batches_in(file: Any, size: int) -> tuple[Any, Iterator[Any]]:
    """Return the schema and the record batches of an open Arrow file, in either of its two formats."""
    arrow = import_arrow()
    file.seek(0)
    is_stream = file.read(6) != b"ARROW1"
    if is_stream:  # Arrow's reader accepts one that ends after any batch
        file.seek(max(0, size - len(_END_OF_STREAM)))
        if file.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise DataError("it is cut off or damaged (it has no end mark). Fetch or write it again.")
    file.seek(0)
    reader = arrow.ipc.open_stream(file) if is_stream else arrow.ipc.open_file(file)
    return reader.schema, iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))


def _valid(batch: Any) -> Any:
    """Return a batch of an Arrow file once it is checked, since damaged offsets would be followed blindly."""
    batch.validate(full=True)
    return batch


class ArrowFile:
    """A Parquet file, or a file of Arrow's own format, as Hugging Face's `save_to_disk` writes."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, printable(path)
        self.is_arrow = path.suffix.lower() == ".arrow"
        self._schema: Any = None  # Python 3.11's cached_property would let only one thread read at a time

    @staticmethod
    def cache_folder() -> Path:
        """Return the folder for what is made from such files."""
        return cache_folder() / "parquet"

    def cache_path(self, suffix: str, *identity: object) -> Path:
        """Return the path in the cache folder for something that is made from this version of the file."""
        return self.cache_folder() / (cache_key((self.name, version_of(self.path), *identity)) + suffix)

    @property
    def schema(self) -> Any:
        """The file's Arrow schema."""

        def empty_table() -> Any:
            with self._opened(exactly=True) as (schema, _):
                return schema.empty_table()

        if self._schema is None:
            self._schema = self._cached(None, empty_table).schema
        return self._schema

    def values(self, column: str) -> list[Any]:
        """Read a whole column that is small enough to hold."""

        def table() -> Any:
            with self._opened(exactly=True) as (schema, batches):
                return import_arrow().Table.from_batches(
                    batches(column, 1 << 20), import_arrow().schema([schema.field(column)])
                )

        return list(self._cached(column, table).column(0).to_pylist())

    def cells(self, column: str) -> Iterator[Any]:
        """Yield the values of a column that is too large to hold."""
        with self._opened(exactly=False) as (_, batches):
            for batch in batches(column, _ROWS_AT_ONCE):
                yield from (cell.as_py() for cell in batch.column(0))

    def first_value(self, column: str) -> Any:
        """Return the first of the first few values that is not null, with no more of its bytes than tell its kind."""

        def table() -> Any:
            with contextlib.closing(self.cells(column)) as cells:  # type: ignore[type-var]
                found = next((cell for _, cell in zip(range(_ROWS_AT_ONCE), cells, strict=False) if cell), None)
            return import_arrow().table({column: [found[:64] if isinstance(found, bytes) else found]})

        return self._cached((column, 0), table).column(0)[0].as_py()

    @contextlib.contextmanager
    def _opened(self, exactly: bool) -> Iterator[tuple[Any, Callable[[str, int], Iterator[Any]]]]:
        """Yield the schema, and a function that gives a column's batches. `exactly` turns reading ahead off."""
        path = self.path
        with reporting_damage(path), self._file(exactly) as file:
            if self.is_arrow:
                schema, whole = batches_in(file, version_of(path)[0])
                yield schema, lambda name, _: (_valid(batch.select([name])) for batch in whole)
            else:
                table = parquet_reader(file, isinstance(path, Url))
                yield (
                    table.schema_arrow,
                    lambda name, rows: (each.select([name]) for each in table.iter_batches(rows, columns=[name])),
                )

    def _file(self, exactly: bool) -> Any:
        path = self.path
        if not isinstance(path, Url):
            return import_arrow().memory_map(os.fsencode(path)) if self.is_arrow else path.open("rb")
        if exactly and not self.is_arrow:  # labels lie in small pieces among the images
            return RangeFile(partial(path.remote.read, path.text), path.size)
        return path.open("rb")

    def row_groups(self) -> list[int]:
        """Return the rows of each row group. An Arrow file is a single group."""

        def table() -> Any:
            with reporting_damage(self.path), self._file(exactly=True) as file:
                if self.is_arrow:
                    counts = [sum(map(len, batches_in(file, size)[1]))]
                else:
                    about = parquet_reader(file, False).metadata
                    counts = [about.row_group(number).num_rows for number in range(about.num_row_groups)]
                    if min(counts, default=0) < 0 or sum(counts) != about.num_rows:
                        raise DataError("it is damaged (its counts of rows disagree). Fetch it again.")
            return import_arrow().table({"rows": counts})

        size = version_of(self.path)[0]
        return list(self._cached(("row groups",), table, size >= _LARGE_BYTES).column(0).to_pylist())

    def _cached(self, what: object, make: Callable[[], Any], is_slow: bool = False) -> Any:
        """Return the small table that `make` reads. If that is remote or slow, it is cached, after its CRC-32."""
        if not (is_slow or isinstance(self.path, Url)):
            return make()
        arrow, path = import_arrow(), self.cache_path(".v1.column", what)
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            if data[4:] and data[:4] == zlib.crc32(data[4:]).to_bytes(4, "little"):
                return arrow.ipc.open_stream(data[4:]).read_all()
        table = make()
        with arrow.ipc.new_stream(stream := io.BytesIO(), table.schema) as writer:
            writer.write_table(table)
        with contextlib.suppress(OSError):  # it is fetched again next time
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(zlib.crc32(data := stream.getvalue()).to_bytes(4, "little") + data)
        return table
