"""Filter expressions: Python's syntax over an episode's values, checked before anything is evaluated."""

import ast
import functools
from typing import Any, NoReturn

import numpy as np
import simpleeval

from beam_envlog._formats._segment import FLAGS
from beam_envlog._model import _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import ENDINGS, Episode
from beam_envlog._model._tree import Path
from beam_envlog.errors import Error, UsageError, _suggestion
from beam_envlog.operations._evaluation import FACTS, FUNCTIONS, OPERATORS, Evaluator, Group

_FIELDS = (
    *("observation", "action", "reward", "discount", "custom_data", *FLAGS),
    *("next_observation", "terminated", "truncated", "return_to_go"),
)
_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Constant, ast.Name),
    *(ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Load),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
)
_MOST_NODES = 400


class Expression:
    def __init__(self, text: str) -> None:
        self._text = text
        try:
            self._root = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            assigns = "=" in text.replace("==", "").replace("<=", "").replace(">=", "").replace("!=", "")
            self._fail(
                "Use == to compare." if assigns else f"It is not an expression ({getattr(error, 'msg', error)})."
            )
        nodes = list(ast.walk(self._root))
        if len(nodes) > _MOST_NODES:
            self._fail("It is too long. Use a Python function instead.")
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        for node in nodes:
            self._check(node, node in called)

    def _fail(self, cause: str) -> NoReturn:
        raise UsageError(f"Bad expression {self._text!r}. {cause}") from None

    def _check(self, node: ast.AST, is_called: bool) -> None:
        if isinstance(node, ast.operator | ast.unaryop) and type(node) not in OPERATORS:
            self._fail("Use and, or and not rather than operators on bits.")
        if not isinstance(node, _SYNTAX):
            self._fail(f"{type(node).__name__} is not allowed. Use a Python function instead.")
        if is_called and getattr(node, "id", None) not in FUNCTIONS:
            name = getattr(node, "id", None) or getattr(node, "attr", "")
            self._fail(
                f"{ast.unparse(node)} is not a function here; write one as max(reward). {_suggestion(name, FUNCTIONS)}"
            )
        if isinstance(node, ast.Name) and not is_called and node.id not in (*FACTS, *_FIELDS, "steps"):
            self._fail(f"{node.id} is not a name here. {_suggestion(node.id, (*FACTS, *_FIELDS, 'True', 'False'))}")
        if isinstance(node, ast.Attribute) and node.attr.startswith("__"):
            self._fail(f"{node.attr} is not a field.")
        if isinstance(node, ast.Compare) and getattr(node.left, "id", None) == "ending":
            for name in (item.id for item in ast.walk(node) if isinstance(item, ast.Name) and item.id in ENDINGS):
                self._fail(f"Text needs quotes: '{name}'.")
            for value in (item.value for item in ast.walk(node) if isinstance(item, ast.Constant)):
                if value not in ENDINGS:
                    self._fail(f"{value!r} is not an ending. {_suggestion(str(value), ENDINGS)}")

    @property
    def names(self) -> set[str]:
        """The step fields and the metadata that it mentions, as `observation/x` and `metadata/y`."""
        paths = filter(None, map(_mentioned, ast.walk(self._root)))
        names = {
            _tree.name_of(path[path[0] == "steps" :]) for path in paths if path[0] in (*_FIELDS, "steps", "metadata")
        }
        return {name for name in names - {"", "metadata"} if not any(other.startswith(f"{name}/") for other in names)}

    def _evaluate(self, episode: Episode, per_row: bool) -> Any:
        try:
            with np.errstate(all="ignore"):
                return Evaluator(episode, per_row).eval(self._text, self._root.body)
        except Error:
            raise
        except (TypeError, ValueError, ArithmeticError, AttributeError, simpleeval.InvalidExpression) as error:
            self._fail(f"On episode {episode.index}: {str(error).rstrip('.')}.")

    def holds_for(self, episode: Episode) -> bool:
        result = self._evaluate(episode, per_row=False)
        if result is None or (np.ndim(result) == 0 and np.asarray(result).dtype == bool):
            return bool(result)
        if isinstance(result, np.ndarray):
            self._fail("It gives a value for each step, not one boolean. Wrap it in any(...), all(...) or mean(...).")
        found = "a group of fields" if isinstance(result, Group) else np.asarray(result, object).tolist()
        self._fail(f"It gives {found!r}, not one boolean. Compare it with something.")

    def per_row(self, episode: Episode) -> Array:
        result = np.asarray(False if (value := self._evaluate(episode, per_row=True)) is None else value)
        if result.dtype != bool or result.shape not in ((), (episode.num_steps,)):
            self._fail("It must give one boolean for each step, as reward > 0 or observation[:, 0] > 1 do.")
        return np.broadcast_to(result, episode.num_steps)


def _mentioned(node: ast.AST) -> Path | None:
    match node:
        case ast.Name(id=name):
            return (name,)
        case ast.Attribute(value=holder, attr=key) | ast.Subscript(value=holder, slice=ast.Constant(value=str(key))):
            return (*path, key) if (path := _mentioned(holder)) else None
    return None


parse = functools.lru_cache(maxsize=64)(Expression)
