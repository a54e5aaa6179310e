"""Which columns of a Parquet file are the image and the label."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from stoker.errors import DataError, UsageError
from stoker.formats.payloads import is_encoded_image
from stoker.sources.layout import is_image
from stoker.sources.options import ColumnName, Options
from stoker.sources.parquet.arrow_files import ArrowFile
from stoker.sources.parquet.images import holds_bytes_and_path

_IMAGES = "image", "img"
_LABELS = "label", "labels"
_OTHER_LABELS = re.compile(
    r"(class|category|target|cls|label|y)([-_ ]?(id|idx|index|name))?|\w+[-_ ]label", re.IGNORECASE
)
_BOOKKEEPING = re.compile(
    r"((.*[-_ ])?(id|idx|index|key|uid|uuid|url|path|file_?name|width|height|split|md5|sha256))|name|file|__\w+__",
    re.IGNORECASE,
)


class Header:
    """The columns of one file. Folders such as `label=cat`, as Hive partitions a table, count as columns too."""

    def __init__(self, file: ArrowFile) -> None:
        self.file, schema = file, file.schema
        self._types = {field.name: field.type for field in schema}
        self.partitions: dict[str, Any] = {}
        for key, _, value in (part.partition("=") for part in reversed(file.name.split("/")[:-1])):
            if not value:
                break
            if key not in self._types:
                self.partitions[key] = int(value) if re.fullmatch(r"-?[0-9]+", value) else value
        self.names: list[str] = [*schema.names, *reversed(self.partitions)]
        try:
            self._features = dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
        except (KeyError, ValueError, TypeError):
            self._features = {}

    def _feature(self, name: str) -> dict[str, Any]:
        """Return what Hugging Face says of a column's values, or of those in its lists."""
        feature = self._features.get(name)
        feature = feature[0] if isinstance(feature, list) and feature else feature
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        return feature if isinstance(feature, dict) else {}

    def classes_of(self, name: str) -> list[str] | None:
        """Return the names of a `ClassLabel` column's numbers."""
        names = self._feature(name).get("names")
        return list(map(str, names)) if isinstance(names, list) else None

    def values(self, name: str, rows: int) -> list[Any]:
        """Return the values of a column. The file's number of `rows` is needed for a partition's."""
        return [self.partitions[name]] * rows if name in self.partitions else self.file.values(name)

    def holds_files(self, name: str) -> bool:
        """Whether a column holds bytes, alone or in Hugging Face's struct with a path."""
        kind = self._types.get(name)
        return holds_bytes_and_path(kind) or str(kind) in ("binary", "large_binary", "binary_view")

    def holds_text(self, name: str) -> bool:
        """Whether a column holds strings."""
        return bool(re.match(r"(dictionary<values=)?(large_)?string", str(self._types.get(name))))

    @cached_property
    def images(self) -> list[str]:
        """The columns of encoded images, or failing those, of the paths of images."""
        typed = [name for name, kind in self._types.items() if holds_bytes_and_path(kind)]
        if found := [name for name in typed if self._feature(name).get("_type", "Image") == "Image"]:
            return found
        binary = [name for name in self._types if self.holds_files(name) and name not in typed]
        if found := [name for name in binary if name in _IMAGES or is_encoded_image(self.file.first_value(name))]:
            return found
        firsts = {name: self.file.first_value(name) or "" for name in self._types if self.holds_text(name)}
        return [name for name, text in firsts.items() if is_image(text) and "://" not in text]

    def named(self, column: ColumnName, argument: str) -> str:
        """Return the column that an argument gives by its name or its number."""
        if isinstance(column, int) and -len(self.names) <= column < len(self.names):
            return self.names[column]
        if column not in self.names:
            raise UsageError(f"{self.file.name} has no column {column!r}. Check {argument}=; it has {self.names[:30]}.")
        return str(column)

    def image(self, options: Options, warnings: list[str]) -> str:
        """Return the column of the image. If that is a guess, a message is added to `warnings`."""
        if options.image is not None:
            name = self.named(options.image, "image")
            if not (self.holds_files(name) or self.holds_text(name)):
                raise UsageError(
                    f"The column {name!r} of {self.file.name} holds {self._types.get(name, 'no files')}, not encoded "
                    "images or their paths. Check image=."
                )
            return name
        if not self.images:
            raise DataError(
                f"{self.file.name}: it has no column of images, only {self.names[:8]}. Name the one with encoded "
                "images or their paths with image= (--image). Other tables are for stoker.open."
            )
        kept = {self.named(each, "columns") for each in options.columns if isinstance(each, int) or each in self.names}
        found = [name for name in self.images if name not in kept] or self.images
        found = [name for name in found if name in _IMAGES] or found
        if found[1:]:
            warnings.append(
                f"{self.file.name} has several columns of images, and {found[0]!r} is taken, not {found[1:]}. "
                "Name the one that you want with image= (--image), and keep others with columns=."
            )
        return found[0]

    def labels(self, image: str, kept: Sequence[str], options: Options, warnings: list[str]) -> list[str]:
        """Return the columns of the label, of which there may be none."""
        if options.label is not None:
            return self._checked([self.named(column, "label") for column in options.label_columns])
        rest = [name for name in self.names if name != image]
        plain = [name for name in rest if name in _LABELS]
        typed = [name for name in rest if self.classes_of(name)]
        guessed = [name for name in rest if _OTHER_LABELS.fullmatch(name) and not self._is_nested(name)]
        guessed = [name for name in guessed if name not in kept and name.lower() != "y"]
        found = sorted(plain) or typed or guessed * (len(guessed) == 1)
        if others := [name for name in found[1:] if name not in kept]:
            warnings.append(
                f"{self.file.name} has several columns of labels, and {found[0]!r} is taken, not {others}. "
                "Name the one that you want with label= (--label)."
            )
        unused = [name for name in rest if name not in kept and not _BOOKKEEPING.fullmatch(name)]
        ids = [name for name in rest if name.lower().endswith("_id") and image not in name]
        if not found and (unused := guessed or unused or ids):
            warnings.append(
                f"{self.file.name} is opened without labels, and its columns {unused[:8]} are not used. Name the "
                "labels with label= (--label), keep columns with columns=, or pass label=() if there are none."
            )
        return self._checked(found[:1])

    def _is_nested(self, name: str) -> bool:
        return self.holds_files(name) or "struct<" in str(self._types.get(name))

    def _checked(self, labels: list[str]) -> list[str]:
        if name := next(filter(self._is_nested, labels), None):
            raise DataError(
                f"The column {name!r} of {self.file.name} holds files or objects, not labels. Name another with label= "
                "(--label), or pass label=(), and keep this one with columns= under that name."
            )
        return labels
