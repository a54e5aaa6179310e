"""Work out what a frame's expressions will give, without running any code."""

import ast
import sys
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

UNKNOWN = object()  # the value of an expression that only looks data up or computes with it
_LIBRARIES = frozenset(["builtins", "ntpath", "numpy", "pandas", "pathlib", "posixpath", "torch"])
_READERS = "PIL.Image", "torchvision.io.", "torchvision.tv_tensors."  # whose functions make a sample's targets
_COMPUTING = ast.Subscript, ast.Slice, ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp
_BUILDING = ast.Tuple, ast.List, ast.Dict, ast.JoinedStr, ast.FormattedValue
_SCALARS = type(None), bool, int, str


class Unproven(Exception):
    """The code is not of a form whose course can be foreseen."""


def _of_class(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return UNKNOWN


def _is_librarys(value: Any) -> bool:
    """Whether the class, function or instance belongs to a library for data, which knows nothing of the dataset."""
    owner = value if issubclass(type(value), type | FunctionType | BuiltinFunctionType) else type(value)
    return type(value) is not MethodType and str(owner.__module__).partition(".")[0] in _LIBRARIES


def _reads_targets(callee: Any) -> bool:
    """Whether it is a function or a class of a library's that reads a mask or wraps a target."""
    if not issubclass(type(callee), type | FunctionType | BuiltinFunctionType):
        return False
    is_opencvs = vars(sys.modules["cv2"]).get(callee.__name__) is callee if "cv2" in sys.modules else False
    return is_opencvs or str(callee.__module__).startswith(_READERS)  # OpenCV's functions name no module


def _attribute(owner: Any, name: str) -> Any:
    if owner is UNKNOWN:
        return UNKNOWN
    kind = type(owner)
    if issubclass(kind, ModuleType):
        value = owner.__dict__.get(name, UNKNOWN)
    elif _is_librarys(owner):
        return UNKNOWN
    elif _of_class(kind, "__getattribute__") is not _of_class(object, "__getattribute__"):
        raise Unproven
    else:
        shared, own = _of_class(kind, name), owner.__dict__ if kind.__dictoffset__ else {}
        if type(shared) is FunctionType:
            shared = MethodType(shared, owner)
        elif type(shared) is staticmethod:
            shared = shared.__func__
        elif hasattr(type(shared), "__get__"):  # such as a property
            raise Unproven
        value = own.get(name, shared)
    if value is UNKNOWN:
        raise Unproven
    return value


class Scope:
    """A frame's variables, as they will be once the statements given to `assign` have run."""

    def __init__(self, frame: FrameType) -> None:
        self.code = frame.f_code
        self._assigned: dict[str, Any] = {}
        self._namespaces = self._assigned, frame.f_locals, frame.f_globals, frame.f_builtins

    def assign(self, target: ast.expr) -> None:
        """Note that variables get new values. Any other target could be the dataset's transform."""
        if isinstance(target, ast.Tuple):
            for each in target.elts:
                self.assign(each)
        elif isinstance(target, ast.Name) and target.id in self.code.co_varnames:
            self._assigned[target.id] = UNKNOWN
        else:
            raise Unproven

    def value(self, node: ast.AST) -> Any:
        """Return the expression's value, or UNKNOWN. Raises Unproven if it calls a function or property of a user's."""
        if isinstance(node, ast.Name):
            for namespace in self._namespaces:
                if node.id in namespace:
                    return namespace[node.id]
            raise Unproven
        if isinstance(node, ast.Attribute):
            return _attribute(self.value(node.value), node.attr)
        if isinstance(node, ast.keyword):
            return self.value(node.value)
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Call):
            callee, operands = self.value(node.func), [*node.args, *(each.value for each in node.keywords)]
            is_method = callee is UNKNOWN and isinstance(node.func, ast.Attribute)
            if not (is_method or (callee is not UNKNOWN and (_is_librarys(callee) or _reads_targets(callee)))):
                raise Unproven
        elif isinstance(node, _COMPUTING + _BUILDING):
            operands = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        else:
            raise Unproven
        for each in operands:
            self.value(each)
        return UNKNOWN

    def is_true(self, test: ast.expr) -> bool:
        """Return the outcome of a condition. Raises Unproven if that takes more than looking values up."""
        match test:
            case ast.UnaryOp(op=ast.Not()):
                return not self.is_true(test.operand)
            case ast.BoolOp():
                return (all if isinstance(test.op, ast.And) else any)(map(self.is_true, test.values))
            case ast.Compare(ops=[ast.Is() | ast.IsNot() | ast.Eq() | ast.NotEq() as op], comparators=[other]):
                left, right = self.value(test.left), self.value(other)
                if left is not UNKNOWN and right is None and isinstance(op, ast.Is | ast.IsNot):
                    return (left is None) == isinstance(op, ast.Is)
                if type(left) in _SCALARS and type(right) in _SCALARS and isinstance(op, ast.Eq | ast.NotEq):
                    return bool(left == right) == isinstance(op, ast.Eq)
                raise Unproven
        value = self.value(test)
        if type(value) in _SCALARS or type(value).__module__ == "albumentations.core.composition":  # it has a length
            return bool(value)
        if value is UNKNOWN or not (_of_class(type(value), "__bool__") is _of_class(type(value), "__len__") is UNKNOWN):
            raise Unproven
        return True
