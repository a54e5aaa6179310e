"""A digest of steps and sources that changes whenever their results might, and is the same in the next run.

It covers the user's own code by its instructions, with the values that it refers to, and libraries by name and
version. Text that names a file stands for that file's size and times too.
"""

import functools
import hashlib
import io
import os
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from stoker.host.code import contents_of, global_names, imported_inside, is_users_module, names_in
from stoker.storage.stamps import stamp_of, track_read

_LONGEST_PATH = 4096
_CACHED_FUNCTION = type(functools.cache(id))
_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl", "__module__"}


def fingerprint(value: Any, skips_lazy: bool = False) -> str:
    """Return a digest of the value and of all that it refers to, as 32 hexadecimal digits.

    With `skips_lazy`, it makes no difference which cached properties of Stoker's own objects have been asked for. The
    files of `cache()` are named without that.
    """
    digest = _Digest(skips_lazy)
    waiting = [value]
    while waiting:
        waiting += reversed(list(digest.add(waiting.pop())))
    return digest.hash.hexdigest()[:32]


class _Digest:
    def __init__(self, skips_lazy: bool) -> None:
        self.hash, self._skips_lazy = hashlib.sha256(), skips_lazy
        self._seen: dict[int, tuple[int, Any]] = {}

    def _write(self, *words: Any) -> None:
        self.hash.update(ascii(words).encode())

    def add(self, value: Any) -> Iterable[Any]:
        """Digest the value itself, and return what it holds."""
        kind = type(value)
        if isinstance(value, str | os.PathLike):
            text = os.fspath(value)
            names_a_file = (
                len(text) < _LONGEST_PATH and ("." in str(text) or os.sep in str(text)) and os.path.isfile(text)
            )
            if names_a_file:
                track_read(text)
            self._write(text, stamp_of(text) if names_a_file else None)
        elif value is None or value is ... or kind in (bool, int, float, complex, range, bytes):
            self._write(value)
        elif kind in (tuple, frozenset):  # whether equal ones are one object is up to the interpreter
            self._write(kind.__name__, len(value))
            return value if kind is tuple else sorted(fingerprint(each, self._skips_lazy) for each in value)
        elif id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            return self._add_object(value)
        return ()

    def _add_object(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        self._write(kind.__qualname__)
        if kind in (list, dict, set):
            self._write(len(value))
            return list(value.items()) if kind is dict else [frozenset(value)] if kind is set else list(value)
        if isinstance(value, type | FunctionType | ModuleType):
            return self._add_code(value)
        if kind.__module__.startswith("stoker.") and hasattr(kind, "_identity"):  # the rest of it is derived from that
            return [value._identity()]
        if isinstance(value, CodeType):
            self._write(value.co_code, value.co_names, value.co_varnames[: value.co_argcount])
            return value.co_consts, [os.environ.get(text) for text in value.co_consts if _may_name_a_variable(text)]
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property | staticmethod | classmethod | _CACHED_FUNCTION):
            return [getattr(value, "fget", None) or getattr(value, "__wrapped__", None)]
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            tensor: Any = value
            dense = tensor.detach().cpu().to_dense().contiguous()
            return str(dense.dtype), tuple(dense.shape), dense.view(-1).view(sys.modules["torch"].uint8).numpy()
        if isinstance(value, np.ndarray):
            return self._add_array(value)
        if isinstance(value, io.IOBase) and hasattr(value, "name"):
            return [value.name]
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # a handle of some kind
            return [kind, getattr(value, "filename", None), getattr(value, "__dict__", None)]
        if isinstance(reduced, str):
            return [reduced]
        state = reduced[2] if len(reduced) > 2 else None
        if self._skips_lazy and kind.__module__.startswith("stoker.") and isinstance(state, dict):
            lazy = [name for name in state if isinstance(getattr(kind, name, None), functools.cached_property)]
            reduced = *reduced[:2], {name: each for name, each in state.items() if name not in lazy}, *reduced[3:]
        return kind, *reduced[:3], *(list(items) for items in reduced[3:5] if items is not None)

    def _add_array(self, array: Any) -> Iterable[Any]:
        self._write(array.dtype.str, array.shape)
        if (
            isinstance(array, np.memmap)
            and array.filename
            and array.mode == "r"
            and not isinstance(array.base, np.ndarray)
        ):
            return array.filename, array.offset, array.strides
        if array.dtype.hasobject or array.dtype.kind in "UT":
            return [array.tolist()]
        self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return ()

    def _add_code(self, code: Any) -> Iterable[Any]:
        name = str(code.__name__ if isinstance(code, ModuleType) else code.__module__)
        module = sys.modules.get(name)
        closure = [contents_of(cell) for cell in getattr(code, "__closure__", None) or ()] if callable(code) else []
        if module is not None and not is_users_module(module):
            version = vars(sys.modules.get(name.partition(".")[0], module)).get("__version__")
            self._write(name, getattr(code, "__qualname__", None), str(version))
            return closure  # a library's decorator may hold the user's function
        if isinstance(code, ModuleType):  # held by an object, so any of it may be used
            return [[item for item in vars(code).items() if not item[0].startswith("__")]]
        if isinstance(code, type):
            return code.__bases__, [item for item in vars(code).items() if item[0] not in _BOOKKEEPING]
        named = (code.__globals__[name] for name in global_names(code.__code__) if name in code.__globals__)
        used = _through_modules([*closure, *named, *imported_inside(code)], code.__code__)
        return code.__code__, code.__defaults__, code.__kwdefaults__, vars(code), used


def _may_name_a_variable(constant: Any) -> bool:
    return isinstance(constant, str) and constant.isascii() and constant.isidentifier()


def _through_modules(values: list[Any], code: CodeType) -> list[Any]:
    """Return the values, with each of the user's modules replaced by the attributes that the code may take from it."""
    attributes = sorted(names_in(code, "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"))
    modules: set[int] = set()
    for value in values:
        if isinstance(value, ModuleType) and is_users_module(value) and id(value) not in modules:
            modules.add(id(value))
            by_text = [each for each in code.co_consts if isinstance(each, str)]  # for getattr
            taken = [vars(value)[name] for name in (*attributes, *by_text) if name in vars(value)]
            values += taken or [[value]]
    return [value for value in values if id(value) not in modules]
