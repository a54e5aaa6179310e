"""Which fields of records are the image and the label, and which others are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from stoker.conventions import BOXES, LABELS
from stoker.data.source import value_at
from stoker.errors import DataError
from stoker.formats.fields import ABSENT, ParsedFields

LABEL_FIELDS = "image/class/label", "label", "labels", "cls", "class", "target", "y"


def label_among(names: Sequence[str]) -> str | None:
    """Return the field that is taken for the label by its name, if there is one."""
    return next((name for name in LABEL_FIELDS if name in names), None)


def values_in(column: Any) -> list[Any]:
    """Return the value of each record in a column of a `ParsedFields`."""
    return column if isinstance(column, list) else [value_at(column[0], row) for row in column[1]]


def text_of_label(value: Any) -> str | None:
    """Return the name of a class, or None if the label is not text."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return value.strip() if isinstance(value, str) else None


@dataclass(frozen=True)
class FieldChoice:
    """What `image=`, `label=` and `columns=` say of records. None leaves a field to be recognised by its name."""

    image: str | None = None
    label: str | tuple[str, ...] | None = None  # a tuple gives a vector, and the empty one no label
    columns: tuple[str, ...] = ()
    classes: tuple[str, ...] | None = None  # for a label of text
    stored: Mapping[str, str] = field(default_factory=dict)  # the field that each stored name holds

    @property
    def labels(self) -> tuple[str, ...]:
        """The fields that `label=` names."""
        return (self.label,) if isinstance(self.label, str) else self.label or ()

    @property
    def kept(self) -> set[str]:
        """The fields that stay in a sample beside its image and its label."""
        return {*self.columns, *self.stored.values()}

    @property
    def has_objects(self) -> bool:
        """Whether the records were packed from samples with boxes, whose "labels" are those of their objects."""
        return {BOXES, LABELS} <= set(self.stored.values())

    def label_in(self, names: Sequence[str]) -> str | None:
        """Return the field of a parsed table that holds the label."""
        if self.label is not None:
            return "label" if self.label else None
        return label_among(
            [name for name in names if name != LABELS] if LABELS in names and self.has_objects else names
        )

    def with_named_members(self, members: dict[str, Any]) -> dict[str, Any]:
        """Return the members of a tar's sample, with the chosen ones under the names that they were asked for by.

        A member may be named without its extension. A value in a JSON member is named by its key, or as `json.key`.
        """
        members = dict(members)
        for name in [name for name in members if name in self.stored]:
            value = members.pop(name)
            members[self.stored[name]] = value[()] if isinstance(value, np.ndarray) else value  # a number has no axes
        for name in (name for name in (self.image, *self.labels, *self.columns) if name and name not in members):
            stems = [each for each in members if name.lower() in (each, each.rpartition(".")[0])]
            if len(stems) == 1:
                members[name] = members.pop(stems[0])
                continue
            for member, value in list(members.items()):
                if isinstance(value, dict) and (key := name.removeprefix(f"{member}.")) in value:
                    members.setdefault(name, value[key])
        return members

    def set_label(self, table: ParsedFields) -> None:
        """Make the chosen fields the table's "label". A record that lacks one is a bad sample."""
        if self.label is None:
            return
        chosen = [values_in(table.columns.get(name, [ABSENT] * table.count)) for name in self.labels]
        for name in {*self.labels, "label"} - set(self.columns):
            table.columns.pop(name, None)
        if chosen:
            table.add_each("label", lambda i: self._label([column[i] for column in chosen]))

    @cached_property
    def _numbers(self) -> dict[str | None, int]:
        return {name: number for number, name in enumerate(self.classes or ())}

    def _label(self, values: list[Any]) -> Any:
        """Make one record's label from the values of its chosen fields."""
        for name, value in zip(self.labels, values, strict=True):
            if value is ABSENT or value is None:
                raise DataError(f"it has no {name!r}, which label= names. Give it one, or remove it.")
        if isinstance(self.label, tuple):
            try:
                return np.concatenate([np.ravel(np.asarray(value, np.float32)) for value in values])
            except (TypeError, ValueError):
                raise DataError(
                    f"its {list(self.label)} are not all numbers, and so make no vector. Name one label= of text."
                ) from None
        if self.classes is None:
            return values[0]
        if (number := self._numbers.get(text_of_label(values[0]))) is None:
            raise DataError(f"its label {values[0]!r:.60} is none of the classes. Give all labels as text.")
        return number
