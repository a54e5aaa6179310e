"""Finds the loops around a training step: whether they have been left, and how often they will run."""

import ast
import dis
import linecache
import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_BENEATH_THE_STEP = "torch.", "stoker.probe.", "stoker.tuning.", "runpy", "importlib"
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class Loops:
    """The loops that the calling thread is in as this is made, innermost first."""

    def __init__(self) -> None:
        frames = (each for each in _frames() if not str(each.f_globals.get("__name__")).startswith(_BENEATH_THE_STEP))
        self._loops = [(frame, loop) for frame in frames for loop in _loops_at(frame)]

    def have_ended(self) -> bool:
        """Return whether the calling thread has left the outermost one."""
        if not self._loops:
            return False
        frame, loop = self._loops[-1]
        return frame not in _frames() or not _holds(loop, frame.f_lineno or loop.lineno)

    def iterations(self) -> int | None:
        """Return how often the innermost body will run in all, or None unless each loop shows its length."""
        try:
            return math.prod(_length(loop, frame) for frame, loop in self._loops) if self._loops else None
        except Exception:  # `len` and attributes are the script's own code
            return None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _loops_at(frame: FrameType) -> list[ast.For | ast.While]:
    if not any("BACKWARD" in each.opname for each in dis.get_instructions(frame.f_code)):  # spares the parsing
        return []
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return []
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
    return [loop for loop in loops if _holds(loop, frame.f_lineno) and loop.lineno >= frame.f_code.co_firstlineno][::-1]


def _length(loop: ast.For | ast.While, frame: FrameType) -> int:
    if not isinstance(loop, ast.For):
        raise LookupError("a while loop")
    return len(_value(loop.iter, {**frame.f_builtins, **frame.f_globals, **frame.f_locals}))


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    """Evaluate an expression that calls nothing of the script's. Of a wrapper, it gives what is wrapped."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names[name]
        case ast.Attribute(owner, name):
            return getattr(_value(owner, names), name)
        case ast.BinOp(left, kind, right):
            return _OPERATORS[type(kind)](_value(left, names), _value(right, names))
        case ast.Call(function, arguments):
            name = getattr(_value(function, names), "__name__", "")
            if name in ("range", "trange"):
                return range(*(_value(each, names) for each in arguments))
            if name == "len":
                return len(_value(arguments[0], names))
            if name in ("enumerate", "tqdm", "tqdm_asyncio", "track"):
                return _value(arguments[0], names)
    raise LookupError(ast.dump(node))
