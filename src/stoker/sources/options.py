"""What the user has said about the data, as every layout receives it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from stoker.formats.fields import Schema
from stoker.formats.framing import ReaderConfig
from stoker.formats.images.decoding import Decoding
from stoker.storage.remote.client import Remote

ColumnName = str | int


@dataclass(frozen=True)
class Options:
    """The arguments of `stoker.open`, checked. None means that the user has not said."""

    format: str | None = None
    raw: bool = False
    schema: Schema = field(default_factory=Schema)
    decoding: Decoding | None = field(default_factory=Decoding)
    reader: ReaderConfig = field(default_factory=ReaderConfig)
    multipart: str = "auto"
    image: ColumnName | None = None
    label: ColumnName | tuple[ColumnName, ...] | None = None  # the empty tuple says that there is no label
    columns: tuple[ColumnName, ...] = ()
    encoding: str | None = None
    label_pattern: re.Pattern[str] | None = None  # in place of `label`: its group in each image's path
    root: Path | None = None
    eos: int | None = None  # that ends each document in a flat file of tokens
    remote: Remote = field(default_factory=Remote)
    sample_by: str | None = None
    indexed: bool = False
    only_streams: bool = True  # compressed lines get no length. The commands tell a stream by that.
    any_columns: bool = False  # Parquet need not hold images
    task: str | None = None

    @property
    def names_columns(self) -> bool:
        """Whether the user has named any column or field."""
        return self.image is not None or bool(self.label) or self.label == 0 or bool(self.columns)

    @property
    def label_columns(self) -> tuple[ColumnName, ...]:
        """The columns that `label` names, of which there may be none."""
        return () if self.label is None else self.label if isinstance(self.label, tuple) else (self.label,)
