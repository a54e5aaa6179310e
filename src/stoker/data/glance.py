"""A quick, shallow look at the state of a user's code, to see whether it has changed."""

import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from stoker.host.code import contents_of, global_names, is_users_module

_MOST_OBJECTS, _MOST_ITEMS = 2000, 64
_SCALARS = bool, int, float, str, type(None)


def glance(root: Any, libraries_too: bool = False) -> list[Any]:
    """The numbers, texts and lengths that the user's functions and objects hold. Arrays are not looked into."""
    return [repr(value)[:200] if type(value) in _SCALARS else len(value) for value in _values(root, libraries_too)]


def holds_sets(root: Any) -> bool:
    return any(isinstance(value, set | frozenset) for value in _values(root, libraries_too=False))


def _values(root: Any, libraries_too: bool) -> Iterator[Any]:
    seen: set[int] = set()
    waiting = deque([(root, libraries_too)])
    while waiting and len(seen) < _MOST_OBJECTS:
        value, counts = waiting.popleft()
        if type(value) in _SCALARS:
            yield from [value] * counts
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, list | tuple | dict | set | frozenset | deque):
                yield from [value] * counts
                if len(value) <= _MOST_ITEMS:
                    waiting += ((item, counts) for item in list(value.values() if isinstance(value, dict) else value))
            else:
                is_users, held = _held_by(value)
                waiting += ((item, is_users or libraries_too) for item in held)


def _held_by(value: Any) -> tuple[bool, list[Any]]:
    if isinstance(value, partial):
        return True, [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return False, [value.__func__, value.__self__]
    is_code = isinstance(value, FunctionType | type)
    home = value.__name__ if isinstance(value, ModuleType) else (value if is_code else type(value)).__module__
    is_users = home not in sys.modules or is_users_module(sys.modules[home])
    if isinstance(value, FunctionType | type | ModuleType) and not is_users:
        return False, []
    attributes = [item for name, item in list(getattr(value, "__dict__", {}).items()) if name != "__slotnames__"]
    if isinstance(value, ModuleType):
        return True, [item for item in attributes if type(item) in _SCALARS]
    if not isinstance(value, FunctionType):
        return is_users, [*attributes, *(type(value).__mro__ if is_users else ())]
    named = [value.__globals__.get(name) for name in global_names(value.__code__)]
    return True, [*attributes, *named, *map(contents_of, value.__closure__ or ()), value.__defaults__]
