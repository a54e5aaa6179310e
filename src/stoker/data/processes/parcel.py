"""A pipeline packed for worker processes, and the messages that refer to its parts instead of copying them."""

import contextlib
import functools
import io
import mmap
import os
import pickle
import random
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from stoker.data.glance import holds_sets
from stoker.data.processes.reducers import (
    GlobalsOf,
    WouldDiffer,
    in_same_order,
    module_named,
    reduce_resource,
    reduce_value,
)
from stoker.host.code import imported_inside, is_users_module
from stoker.host.memory import nameless_file
from stoker.storage.descriptor import Descriptor

_ALIGNMENT = 64
_IN_LINE_BYTES = 4096
# What scripts commonly set on libraries, and a forked worker would have inherited.
_SETTINGS = [
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"),
]
_NOT_SENT = "__builtins__", "__loader__", "__spec__"
_BY_VALUE = threading.Lock()  # cloudpickle's list of modules is global


def _part(number: int) -> Any:
    """Stands in a pickle for a numbered object; `_Reader` supplies the real lookup."""
    raise pickle.UnpicklingError(f"part {number} can be read only beside its parcel")


class _Reader(pickle.Unpickler):
    def __init__(self, file: Any, buffers: Iterable[Any], lookup: Callable[[int], Any]) -> None:
        super().__init__(file, buffers=buffers)
        self._lookup = lookup

    def persistent_load(self, description: Any) -> Any:
        return in_same_order(*description)

    def find_class(self, module: str, name: str) -> Any:
        return self._lookup if (module, name) == (__name__, "_part") else super().find_class(module, name)


class _Writer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, reduce: Callable[[Any], Any], in_line: int) -> None:
        self.file, self._reduce = io.BytesIO(), reduce
        buffers: list[memoryview] = []
        self.buffers = buffers

        def keep_in_line(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes > in_line:
                buffers.append(raw)
            return raw.nbytes <= in_line

        super().__init__(self.file, 5, keep_in_line)

    def reducer_override(self, value: Any) -> Any:
        reduced = self._reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class _SetWriter(_Writer):
    """Only this hook sees sets. It is called for every object, so it is used only where there are some."""

    def persistent_id(self, value: Any) -> Any:
        is_of_text = type(value) in (set, frozenset) and len(value) > 1 and all(type(each) is str for each in value)
        return (list(value), type(value) is frozenset) if is_of_text else None


class Parts:
    """The objects that both sides hold: the pipeline's own, and the user's classes and functions."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self._numbers = {id(part): number for number, part in enumerate(parts)}

    def _reduce(self, value: Any) -> Any:
        number = self._numbers.get(id(value))
        return reduce_value(value) if number is None else (_part, (number,))

    def dumps(self, value: Any, in_line: int = sys.maxsize) -> tuple[bytes, list[memoryview]]:
        """The pickle, and the arrays of more than `in_line` bytes, which it leaves out."""
        writer = _Writer(self._reduce, in_line)
        writer.dump(value)
        return writer.file.getvalue(), writer.buffers

    def loads(self, data: bytes, buffers: Iterable[Any] = ()) -> Any:
        return _Reader(io.BytesIO(data), buffers, self._parts.__getitem__).load()


class Parcel:
    """The user's own modules travel by value, as the script has left them, and are not imported again."""

    def __init__(self, cargo: Any, may_import: bool) -> None:
        self.imports_because = ""
        try:
            self._pack(cargo, by_value=True)
        except Exception as error:  # a global that cannot travel may well be made by an import
            if not may_import or isinstance(error, WouldDiffer):
                raise
            self._pack(cargo, by_value=False)
            self.imports_because = str(error)
        self.nbytes, self.pickle_bytes = sum(map(len, self._pieces)), len(self._pieces[0])
        surroundings = zlib.crc32(ascii((os.getcwd(), os.environ)).encode())
        self.checksum = functools.reduce(lambda so_far, piece: zlib.crc32(piece, so_far), self._pieces, surroundings)

    def _pack(self, cargo: Any, by_value: bool) -> None:
        parts: list[Any] = []
        own_generators: list[Any] = []
        imports: list[ModuleType] = []
        self.modules: set[str] = set()
        self.descriptors: list[Descriptor] = []
        generator_kinds = random.Random, np.random.RandomState, np.random.Generator
        torchs_kind = getattr(sys.modules.get("torch"), "Generator", None)

        def reduce(value: Any) -> Any:
            kind = type(value)
            if kind is Descriptor:
                self.descriptors.append(value)
                return _part, (len(self.descriptors) - 1,)
            if isinstance(value, type | FunctionType | ModuleType):
                name = str(value.__name__ if isinstance(value, ModuleType) else value.__module__)
                self.modules.add(name)
                module = sys.modules.get(name)
                if by_value and is_users_module(module) and name not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
                if by_value and module is not None and is_users_module(module):
                    writer.globals_ref.setdefault(id(vars(module)), GlobalsOf(module))
                    if value is module:
                        return module_named, (name,), {k: v for k, v in vars(module).items() if k not in _NOT_SENT}
                if (module is None or is_users_module(module)) and not isinstance(value, ModuleType):
                    parts.append(value)
                    imports.extend(imported_inside(value) if by_value and isinstance(value, FunctionType) else ())
            elif str(kind.__module__).startswith("stoker."):
                parts.append(value)
            reduced = reduce_resource(value)
            if reduced is NotImplemented and (kind in generator_kinds or kind is torchs_kind):
                own_generators.append(value)
            return reduced

        with _BY_VALUE, contextlib.ExitStack() as undo:
            writer = (_SetWriter if holds_sets(cargo) else _Writer)(reduce, _IN_LINE_BYTES)
            writer.dump(cargo)
            while imports:
                writer.dump(imports.pop())
            writer.dump(None)
            self.parts = Parts(parts[:])
            writer.dump((parts[:], own_generators[:], _library_settings()))  # the first two, as references
        self._pieces = [writer.file.getbuffer(), *writer.buffers]

    def seal(self) -> tuple[Descriptor, list[tuple[int, int]]]:
        """The parcel in shared memory, and where each piece of it lies."""
        descriptor, spans, start = Descriptor(nameless_file()), [], 0
        with open(descriptor.number, "wb", closefd=False) as file:
            for piece in self._pieces:
                file.seek(start)
                file.write(piece)
                spans.append((start, start + len(piece)))
                start += -(-len(piece) // _ALIGNMENT) * _ALIGNMENT
        return descriptor, spans

    def drop_contents(self) -> None:
        self._pieces = []


def unpack(number: int, spans: list[tuple[int, int]], descriptors: list[int]) -> tuple[Any, Parts, list[Any]]:
    """The cargo, its parts and the generators that it holds. Workers share its arrays until one writes to them."""
    whole = memoryview(mmap.mmap(number, 0, access=mmap.ACCESS_COPY))
    os.close(number)
    first, *buffers = (whole[start:end] for start, end in spans)
    reader = _Reader(io.BytesIO(first), buffers, [Descriptor(each) for each in descriptors].__getitem__)
    cargo = reader.load()
    while (module := reader.load()) is not None:  # that functions import as they run
        sys.modules[module.__name__] = module
    parts, own_generators, settings = reader.load()
    _apply(*settings)
    return cargo, Parts(parts), own_generators


def _library_settings() -> tuple[Any, ...]:
    values = [(module, name, getattr(sys.modules[module], name)) for module, name in _SETTINGS if module in sys.modules]
    filters = [each for each in warnings.filters if each[0] == "ignore" and each[2].__module__ == "builtins"]
    return values, filters, str(sys.modules["torch"].get_default_dtype()) if sys.modules.get("torch") else None


def _apply(values: list[tuple[str, str, Any]], filters: list[Any], dtype: str | None) -> None:
    for module, name, value in values:
        setattr(import_module(module), name, value)
    warnings.filters[:0] = filters  # type: ignore[index]
    if dtype is not None and (torch := sys.modules.get("torch")):
        torch.set_default_dtype(getattr(torch, dtype.removeprefix("torch.")))
