"""What decides a function's results besides the text of its module: which function it is, and the globals it reads."""

import functools
import hashlib
import inspect
import os
import sysconfig
import types
from collections.abc import Iterator, Set
from typing import Any

import numpy as np

_DEEPEST = 16
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, os.PathLike)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def state_of(function: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(function, {}, 0):
        digest.update(piece if isinstance(piece, bytes) else piece.encode(errors="surrogatepass"))
        digest.update(b"\0")
    return digest.hexdigest()


def _is_users(value: Any) -> bool:
    module = inspect.getmodule(value)
    name = getattr(value, "__module__", None) or ""
    is_library = (getattr(module, "__file__", None) or "").startswith(_LIBRARIES)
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
