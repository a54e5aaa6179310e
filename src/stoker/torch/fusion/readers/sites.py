"""Find the call that a frame is making in the syntax tree of its source."""

import ast
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

# With these, code can reach a variable without naming it.
_REFLECTION = frozenset(["breakpoint", "eval", "exec", "f_locals", "locals", "set_trace", "setattr", "vars"])


class Site(NamedTuple):
    """A call, and the parent of every node in its file."""

    call: ast.Call
    parents: dict[ast.AST, ast.AST]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the node's ancestors, from its parent to its function."""
        while not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.Module):
            node = self.parents[node]
            yield node


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> tuple[dict[ast.AST, ast.AST], list[CodeType]]:
    """Return the parent of every node, and the code of every function."""
    with warnings.catch_warnings(action="ignore"):  # Python has given them when it ran the file
        try:
            tree = ast.parse(source)
            codes = [compile(tree, "", "exec", dont_inherit=True)]
        except (SyntaxError, ValueError, RecursionError):
            return {}, []
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}, codes


@functools.lru_cache(maxsize=256)
def site_of(code: CodeType, offset: int) -> Site | None:
    """Return the call at this offset in the bytecode, or None if the source cannot show what the code does.

    The source counts only if it compiles to the very code that runs, since the file may have been edited.
    """
    parents, codes = _parsed("".join(linecache.getlines(code.co_filename)))
    if code not in codes or _REFLECTION.intersection(code.co_names):
        return None
    *_, instruction = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if "CALL" not in instruction.opname or instruction.positions is None:
        return None
    end = instruction.positions.end_lineno, instruction.positions.end_col_offset  # its closing bracket
    calls = (node for node in parents if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end)
    return next((Site(call, parents) for call in calls), None)


@functools.lru_cache(maxsize=1024)
def reads(node: ast.AST, name: str) -> frozenset[ast.Name]:
    """Return the places within the node that need the variable's value."""
    updated = {each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign)}
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name)
    return frozenset(each for each in names if not isinstance(each.ctx, ast.Store) or each in updated)


@functools.lru_cache(maxsize=1024)
def jumps(statement: ast.stmt) -> bool:
    """Whether the statement holds a `break` or a `continue`."""
    return any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(statement))
