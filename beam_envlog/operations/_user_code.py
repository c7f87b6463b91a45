"""The user's own functions: how they are named, how they travel to workers, and how a change to one is noticed."""

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import linecache
import os
import pickle
import sys
import sysconfig
import traceback
import types
import uuid
from collections.abc import Callable, Iterable, Iterator, Set
from pathlib import Path
from typing import Any

import numpy as np

from beam_envlog._model._episode import Episode
from beam_envlog._system._flags import Kind
from beam_envlog.errors import DamageError, JobError, UsageError, _suggestion

_DEEPEST = 16
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, os.PathLike)
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def _with_path(reference: str, move: Callable[[str], str]) -> str:
    """A module that is a file beside the recipe, or in the current folder, is named as that file."""
    module, _, name = reference.rpartition(":")
    if not module:
        return reference
    file = move(module if module.endswith(".py") else f"{module}.py")
    return f"{file}:{name}" if module.endswith(".py") or os.path.isfile(file) else reference


FUNCTION = Kind("MODULE:FUNCTION", with_path=_with_path)


class UserFunction:
    """Travels to workers by name, with the text of its module in case they do not have that file."""

    def __init__(self, reference: str, flag: str = "--map") -> None:
        self.reference, self.__name__ = reference, os.path.basename(reference)  # A manifest has the name.
        self._flag = flag
        module, _, self._name = reference.rpartition(":")
        if not module or not self._name:
            raise UsageError(f"{flag} takes module:function or file.py:function, not {reference!r}.")
        self._folder, self.absolute_reference = os.getcwd(), FUNCTION.moved(reference, os.path.abspath)
        if module.endswith(".py"):
            path = Path(module).expanduser().absolute()
            if not path.is_file():
                raise UsageError(f"{flag} {reference}: there is no file {path}.")
            self._folder, module = str(path.parent), path.stem
        self._module = module
        self._source: tuple[str, str] | None = None
        self._function: Any = None
        loaded = self._import(path if reference.rpartition(":")[0].endswith(".py") else None)
        if not callable(getattr(loaded, self._name, None)):
            functions = [name for name, value in vars(loaded).items() if callable(value)]
            raise UsageError(
                f"{flag} {reference}: {module} has no function {self._name}. {_suggestion(self._name, functions)}"
            )
        file = getattr(loaded, "__file__", None) or ""
        if file.endswith(".py") and not loaded.__package__:
            self._source = file, importlib.util.decode_source(Path(file).read_bytes())
        self.fingerprint = _fingerprint(getattr(loaded, self._name), file)

    def _import(self, path: Path | None) -> types.ModuleType:
        if self._folder not in sys.path:
            sys.path.append(self._folder)
        try:
            if path:
                return self._execute(str(path), importlib.util.decode_source(path.read_bytes()))
            return importlib.import_module(self._module)
        except Exception as error:
            raise UsageError(f"{self._flag} {self.reference}: importing {self._module} raised {error!r}.") from None

    def _execute(self, file: str, text: str) -> types.ModuleType:
        module = types.ModuleType(self._module)
        module.__file__ = file
        # Tracebacks then show the lines, although a worker may lack the file.
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        sys.modules.setdefault(self._module, module)
        exec(compile(text, file, "exec"), vars(module))
        return module

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": None}

    def loaded(self) -> Any:
        """The function itself."""
        if self._function is None:
            if self._folder not in sys.path:
                sys.path.append(self._folder)
            self._function = getattr(self._execute(*self._source) if self._source else self._import(None), self._name)
        return self._function

    def __call__(self, episode: Episode) -> Episode | list[Episode] | None:
        function = self.loaded()
        place = f"--map {self.reference}", f"on episode {episode.index} ({episode.id})"
        try:
            result = function(episode)
            if isinstance(result, Iterable) and not isinstance(result, dict):
                result = list(result)
        except DamageError:  # Steps are decoded when first looked at, which may be in the user's code.
            raise
        except (Exception, SystemExit) as error:
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            details = "".join(traceback.format_exception(type(error), error, own_frames))
            raise JobError(f"{place[0]} raised {type(error).__name__} {place[1]}.", details) from error
        for item in result if isinstance(result, list) else [] if result is None else [result]:
            if not isinstance(item, Episode):
                raise JobError(
                    f"{place[0]} gave {type(item).__name__} {place[1]}. Return an Episode, as episode.with_steps(...) "
                    "does, or several, or None to drop it."
                )
        return result  # type: ignore[no-any-return]


def reference_of(function: Any) -> str | None:
    """The text under which `UserFunction` finds this function again, if there is one."""
    if isinstance(function, UserFunction):
        return function.absolute_reference
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name}" if is_importable else None


def name_of_function(function: Callable[..., Any]) -> str:
    code, name = getattr(function, "__code__", None), getattr(function, "__name__", type(function).__name__)
    return f"{name} at line {code.co_firstlineno}" if code and name == "<lambda>" else name


def describe_function(function: Callable[..., Any]) -> dict[str, Any]:
    """For a manifest. If its `sha256` and `state` are those of an earlier run, the function does the same."""
    own = function.fingerprint if isinstance(function, UserFunction) else _fingerprint(function)
    return {"function": name_of_function(function), **own}


def _fingerprint(function: Any, file: str = "") -> dict[str, str]:
    """Of the text of the user's files behind it, and of the values that it reads. What cannot be told never repeats."""
    text, state = hashlib.sha256(), hashlib.sha256()
    for piece in _pieces(function, {}, 0):
        state.update((piece if isinstance(piece, bytes) else piece.encode(errors="surrogatepass")) + b"\0")
    try:
        inner, bound = _unbound(function)
        state.update(pickle.dumps(bound) if bound else b"")
        for path in sorted(_files_behind(Path(file or _file_of(inner)), set())):
            text.update(path.read_bytes())
    except (OSError, TypeError, ValueError, AttributeError, SyntaxError, pickle.PicklingError):
        text.update(uuid.uuid4().bytes)
    return {"sha256": text.hexdigest(), "state": state.hexdigest()}


def _unbound(function: Any) -> tuple[Any, list[Any]]:
    """The function inside any partial, and the values that were bound to it when the program ran."""
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        bound, function = [*bound, function.args, function.keywords], function.func
    if not inspect.isfunction(function):
        return function, [*bound, function]
    if "<" in function.__qualname__:  # The text of a lambda or an inner function does not show its defaults.
        bound += filter(None, [function.__defaults__, function.__kwdefaults__])
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return function, [*bound, *(own for own in cells if not isinstance(own, types.FunctionType | types.ModuleType))]


def _file_of(function: Any) -> str:
    """Raises for one without a file, such as that of a notebook."""
    scope = function.__globals__ if inspect.isfunction(function) else vars(inspect.getmodule(function))
    return str(scope.get("__file__", ""))


def _files_behind(file: Path, found: set[Path]) -> set[Path]:
    """The file, and those of the user's own modules that it imports, at any depth and also inside functions."""
    found.add(file)
    if file.suffix != ".py" or _is_library(file):
        return found
    for node in ast.walk(ast.parse(file.read_bytes())):
        for path in _imported(node, file) if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if path not in found:
                _files_behind(path, found)
    return found


def _imported(node: ast.Import | ast.ImportFrom, file: Path) -> Iterator[Path]:
    """It imports nothing, as a module may do anything when it is imported."""
    module, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
    for parts in (f"{module}.{alias.name}".strip(".").split(".") for alias in node.names):
        for folder in [file.parents[level - 1]] if level else _folders_with(parts[0], file):
            paths = (folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1))
            yield from (
                own for path in paths for own in (path.with_suffix(".py"), path / "__init__.py") if own.is_file()
            )


def _folders_with(name: str, importer: Path) -> list[Path]:
    """Where a top-level module may lie, unless it is a library."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:
        spec = None
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else [str(importer)]
    is_own = name != "beam_envlog" and all(os.path.isabs(own) and not _is_library(Path(own)) for own in places)
    return [Path(own).parent for own in places] if is_own else []


def _is_library(path: Path) -> bool:
    return path.is_relative_to(sysconfig.get_path("stdlib")) or not _LIBRARY_FOLDERS.isdisjoint(path.parts)


def _is_users(value: Any) -> bool:
    module = inspect.getmodule(value)
    name = getattr(value, "__module__", None) or ""
    is_library = _is_library(Path(getattr(module, "__file__", None) or ""))
    return not is_library and name.partition(".")[0] not in ("builtins", "beam_envlog")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, types.CodeType) else ()


def _pieces(value: Any, visited: dict[int, Any], depth: int) -> Iterator[str | bytes]:
    """An object of a library, such as a logger or a random generator, counts only by its type."""
    if isinstance(value, _PLAIN):
        yield repr(value)
        return
    yield getattr(value, "__qualname__", None) or type(value).__qualname__
    if id(value) in visited or depth > _DEEPEST:
        return
    visited[id(value)] = value
    children: Any = ()
    if isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape}"
        children = value.flat if value.dtype == object else [hashlib.sha256(value.tobytes()).digest()]
    elif isinstance(value, Set):
        children = sorted(map(repr, value))
    elif isinstance(value, dict):
        children = [part for item in value.items() for part in item]
    elif isinstance(value, list | tuple):
        children = value
    elif isinstance(value, functools.partial):
        children = [value.func, value.args, value.keywords]
    elif isinstance(value, types.MethodType):
        children = [value.__func__, value.__self__]
    elif isinstance(value, types.FunctionType) and _is_users(value):
        code, scope = value.__code__, value.__globals__
        constants = [constant for constant in code.co_consts if isinstance(constant, _PLAIN)]
        names = list(dict.fromkeys(_names(code)))
        # A lambda has no name to tell it from the others in its module.
        cells = [cell.cell_contents for cell in value.__closure__ or () if callable(cell.cell_contents)]
        children = [cells, constants, names, code.co_firstlineno, *(scope[name] for name in names if name in scope)]
        modules = (
            own for own in children if isinstance(own, types.ModuleType) and hasattr(own, "__file__") and _is_users(own)
        )
        children += [vars(module)[name] for module in list(modules) for name in names if name in vars(module)]
    elif not isinstance(value, type | types.ModuleType | types.FunctionType) and _is_users(type(value)):
        children = [getattr(value, "__dict__", None), getattr(type(value), "__call__", None)]  # noqa: B004
    for child in children:
        yield from _pieces(child, visited, depth + 1)
