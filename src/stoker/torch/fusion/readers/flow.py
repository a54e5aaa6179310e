"""Prove from the callers' source that a function's result goes to one call, and nowhere else.

The result may be returned, be held in a local variable that is read once, and pass conditions whose outcome is known.
The statements on its way may only look data up and compute with it. Anything else is unproven.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any

from stoker.torch.fusion.readers.scope import UNKNOWN, Scope, Unproven
from stoker.torch.fusion.readers.sites import Site, jumps, reads, site_of

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CATCHING = ast.Try, ast.TryStar, ast.With, ast.AsyncWith
_LOOPS = ast.For, ast.AsyncFor, ast.While
# These evaluate all of their parts, from left to right.
_IN_ORDER = ast.Call, ast.Tuple, ast.List, ast.Yield, ast.Subscript, ast.Attribute, ast.BinOp


def only_consumer(function: Any, caller: FrameType, passes_on: Callable[[Any], bool]) -> Any:
    """Return the callable that will get, as an argument, the result of the call of `function` that `caller` makes.

    The result is followed through the callables that `passes_on` accepts. Returns None unless it is proved that no
    other code gets the result.
    """
    if sys.gettrace() or "pydevd" in sys.modules:  # a debugger shows every variable
        return None
    frame: FrameType | None = caller
    try:
        while frame is not None and (site := site_of(frame.f_code, frame.f_lasti)):
            scope = Scope(frame)
            # Code in C, such as a cache, could stand between two frames and keep the result.
            if _identity(scope.value(site.call.func)) is not function:
                return None
            if (consumer := _follow(site, scope, passes_on)) is not None:
                return consumer
            function, frame = frame.f_code, frame.f_back
    except Unproven:
        pass
    return None


def _identity(callee: Any) -> Any:
    """Return the code that a function, a method or a partial of one runs. Any other callable stands for itself."""
    callee = callee.func if type(callee) is functools.partial else callee
    callee = callee.__func__ if type(callee) is MethodType else callee
    return callee.__code__ if type(callee) is FunctionType else callee


def _follow(site: Site, scope: Scope, passes_on: Callable[[Any], bool]) -> Any:
    """Return the callable that gets the call's result, or None if the frame returns it."""
    node: ast.AST = site.call
    while True:
        match parent := site.parents[node]:
            case ast.keyword(arg=str()):
                node = parent
            case ast.Call() if parent.func is not node:
                if (callee := scope.value(parent.func)) is UNKNOWN or callee is None:
                    raise Unproven
                if not passes_on(callee):
                    return callee
                for other in (*parent.args, *parent.keywords):
                    if other is not node:
                        scope.value(other)
                node = parent
            case ast.Assign(targets=[ast.Name(id=name)]):
                node = _only_read(site, scope, parent, name)
            case ast.Return() | ast.Lambda() if not scope.code.co_flags & _RESUMABLE:
                if any(map(_runs_code_on_leaving, site.around(node))):
                    raise Unproven
                return None
            case _:
                raise Unproven


def _runs_code_on_leaving(node: ast.AST) -> bool:
    return isinstance(node, _CATCHING) and (not isinstance(node, ast.Try) or bool(node.finalbody))


def _following(site: Site, statement: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements that run after this one, as far as that is certain."""
    while True:
        parent = site.parents[statement]
        blocks: list[Any] = [getattr(parent, part, []) for part in ("body", "orelse")]
        if (block := next((each for each in blocks if statement in each), None)) is None:  # it lies in a `finally`
            return
        yield from block[block.index(statement) + 1 :]
        if isinstance(parent, ast.Try) and not parent.finalbody:
            yield from parent.orelse if block is parent.body else ()
        elif not isinstance(parent, ast.If):
            return
        statement = parent


def _only_read(site: Site, scope: Scope, assignment: ast.Assign, name: str) -> ast.Name:
    """Return the one place that will read the value which is assigned to the variable."""
    if name not in scope.code.co_varnames or name in scope.code.co_cellvars:
        raise Unproven
    scope.assign(assignment.targets[0])
    settled: set[ast.Name] = set()  # the reads in branches that are not taken
    waiting = list(_following(site, assignment))
    while waiting:
        statement = waiting.pop(0)
        if _may_catch_and_read(site, assignment, statement, name):
            break
        if isinstance(statement, ast.If):
            branches = statement.body, statement.orelse
            taken, other = branches if _is_true(scope, statement.test, name, settled) else branches[::-1]
            waiting[:0] = taken
            settled.update(*(reads(each, name) for each in other))
        elif isinstance(statement, ast.Assert) and _is_true(scope, statement.test, name, settled):
            continue
        elif not isinstance(statement, ast.Assign | ast.Return | ast.Expr) or statement.value is None:
            break
        elif reads(statement, name):
            read = _first_read(scope, statement.value, name, settled)
            if _is_dead_after(site, assignment, [statement, *waiting], name, settled | {read}):
                return read
            break
        elif isinstance(statement, ast.Assign):
            scope.value(statement.value)
            for target in statement.targets:
                if _binds(target, name):
                    raise Unproven
                scope.assign(target)
        else:
            break
    raise Unproven


def _is_true(scope: Scope, test: ast.expr, name: str, settled: set[ast.Name]) -> bool:
    """Do as `Scope.is_true` does, but also for a check that the result is there. Its read is then settled."""
    match test:
        case ast.Compare(ast.Name(id=tested), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]) if tested == name:
            settled |= reads(test, name)
            return isinstance(op, ast.IsNot)
    return scope.is_true(test)


def _binds(target: ast.expr, name: str) -> bool:
    if isinstance(target, ast.Tuple):
        return any(_binds(each, name) for each in target.elts)
    return isinstance(target, ast.Name) and target.id == name


def _first_read(scope: Scope, node: ast.AST, name: str, settled: set[ast.Name]) -> ast.Name:
    """Return the expression's first read of the variable. What is evaluated before it must be harmless."""
    if isinstance(node, ast.Name) and node.id == name:
        return node
    if isinstance(node, ast.IfExp):
        taken, other = (node.body, node.orelse) if scope.is_true(node.test) else (node.orelse, node.body)
        settled |= reads(other, name)
        return _first_read(scope, taken, name, settled)
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        parts: list[Any] = node.values
    else:
        children = ast.iter_child_nodes(node) if isinstance(node, (*_IN_ORDER, ast.keyword)) else []
        parts = [each for each in children if isinstance(each, ast.expr | ast.keyword)]
    for part in parts:
        if reads(part, name):
            return _first_read(scope, part, name, settled)
        scope.value(part)
    raise Unproven


def _may_catch_and_read(site: Site, assignment: ast.Assign, statement: ast.stmt, name: str) -> bool:
    """Whether the frame could catch an error of the statement's, and then read the variable."""
    *blocks, function = site.around(statement)
    for block in blocks:
        if isinstance(block, _CATCHING):
            if assignment not in block.body:
                return True
            later = block.body[block.body.index(assignment) + 1 :]
            if reads(function, name).difference(*(reads(each, name) for each in later)):
                return True
    return False


def _is_dead_after(site: Site, assignment: ast.Assign, ahead: list[ast.stmt], name: str, known: set[ast.Name]) -> bool:
    """Whether nothing reads the value from the first of these statements on, apart from the `known` reads."""
    for statement in ahead:
        if not reads(statement, name) <= known:
            return False
        if jumps(statement) or _may_catch_and_read(site, assignment, statement, name):
            break
        if isinstance(statement, ast.Return) or any(_binds(each, name) for each in getattr(statement, "targets", ())):
            return True
    *blocks, function = site.around(assignment)
    # The next turn of a loop must not come to the read without the assignment.
    may_repeat = any(isinstance(each, _LOOPS) for each in blocks) and not isinstance(blocks[0], _LOOPS)
    return reads(function, name) <= known and not may_repeat
