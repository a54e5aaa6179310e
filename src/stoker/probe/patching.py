"""Wraps a library's functions when it is imported, without showing in its tracebacks or compiled graphs."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

from stoker.probe.stacks import PROBE_FOLDER

Before = Callable[[tuple[Any, ...], dict[str, Any]], Any]
After = Callable[[Any, Any], None]
FAILED = object()  # the result that `after` sees if the call raised


def tracing() -> bool:
    """Return whether torch.compile is tracing this code rather than running it. Replaced when torch is imported."""
    return False


def forget_frame(error: BaseException) -> None:
    """Drop the catching frame from the traceback. A bare `raise` does not put it back."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next


class Patches:
    """Makes changes to other modules that can be undone. It is also the import finder that sees them being loaded."""

    def __init__(self, fail: Callable[[Exception], None]) -> None:
        self.fail = fail
        self._waiting: dict[str, list[Callable[[Any], object]]] = {}
        self._undo: list[Callable[[], None]] = []
        self._finding: set[str] = set()
        sys.meta_path.insert(0, self)

    def when_imported(self, name: str, install: Callable[[Any], object]) -> None:
        """Call `install` with a module once it has been imported, or now if it already is."""
        self._waiting.setdefault(name, []).append(install)
        if sys.modules.get(name) is not None:  # None is how a script blocks an import
            self._install(name, sys.modules[name])

    def _install(self, name: str, module: ModuleType) -> None:
        for install in self._waiting.pop(name, ()):
            try:
                install(module)
            except Exception as error:
                self.fail(error)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and hasattr(loader, "__dict__") and not isinstance(loader, type):
            execute = loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                try:
                    execute(module)
                except BaseException as error:
                    forget_frame(error)
                    raise
                self._install(module.__name__, module)

            loader.exec_module = execute_and_install
        return spec

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute until `undo` is called."""
        inherited, original = name not in vars(owner), vars(owner).get(name)
        setattr(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is value:  # or someone has since wrapped ours, which must then stay
                delattr(owner, name) if inherited else setattr(owner, name, original)

        self._undo.append(undo)

    def on_undo(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)

    def around(self, owner: Any, name: str, before: Before, after: After) -> None:
        """Wrap a function, so that `before(args, kwargs)` runs first and `after(token, result)` last.

        The token is what `before` returned; if that is None, `after` is not called. A function that this version of the
        library lacks is passed over.
        """
        function, fail = getattr(owner, name, None), self.fail
        if function is None:
            return

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if tracing():
                return function(*args, **kwargs)
            token, result = None, FAILED
            try:
                try:
                    token = before(args, kwargs)
                except Exception as error:
                    fail(error)
                result = function(*args, **kwargs)
                return result
            except BaseException as error:
                forget_frame(error)
                raise
            finally:
                if token is not None:
                    try:
                        after(token, result)
                    except Exception as error:
                        fail(error)

        if isinstance(function, BuiltinFunctionType) and isinstance(owner, ModuleType):
            wrapper.__module__ = owner.__name__  # pickle looks for it there, and `posix` still has the original
        self.replace(owner, name, wrapper)

    def around_exported(self, owner: Any, package: str | None, name: str, before: Before, after: After) -> None:
        """Wrap a function as `around` does, also where `package` has already exported it."""
        original = getattr(owner, name, None)
        self.around(owner, name, before, after)
        if package and original is not None and vars(sys.modules[package]).get(name) is original:
            self.replace(sys.modules[package], name, getattr(owner, name))

    def undo(self) -> None:
        """Revert every change, latest first, and stop watching imports."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._waiting.clear()
        while self._undo:
            self._undo.pop()()


def hide_from_dynamo(dynamo: Any) -> None:
    """Make torch.compile skip the probe's code. It would compile any frame that starts, even a signal handler's."""
    eval_frame, types = dynamo.eval_frame, dynamo.types

    def skip(code: CodeType, wraps_users_code: bool) -> None:
        if hasattr(types, "FrameExecStrategy"):
            beneath = types.FrameAction.DEFAULT if wraps_users_code else types.FrameAction.SKIP
            eval_frame.set_code_exec_strategy(code, types.FrameExecStrategy(types.FrameAction.SKIP, beneath))
        else:
            eval_frame.skip_code(code)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                skip(inner, inner.co_name in ("wrapper", "execute_and_install"))

    for module in list(sys.modules.values()):
        if type(module) is ModuleType and str(vars(module).get("__file__")).startswith(PROBE_FOLDER):
            owners = [module, *(value for value in vars(module).values() if isinstance(value, type))]
            for function in (value for owner in owners for value in list(vars(owner).values())):
                code = getattr(function, "__code__", None)
                if isinstance(code, CodeType) and code.co_filename.startswith(PROBE_FOLDER):
                    skip(code, wraps_users_code=False)
