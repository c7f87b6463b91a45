"""An expression, checked before anything is evaluated, and the forms that its result may take."""

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from beam_envlog._model import _columns, _groups, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import ENDINGS
from beam_envlog._model._legend import FLAGS, METADATA, Note
from beam_envlog._model._tree import Path, Tree
from beam_envlog._system._limits import MAX_EXPRESSION_NODES
from beam_envlog.errors import Error, UsageError, _suggestion
from beam_envlog.operations._expressions._evaluation import FACTS, SCORE, Evaluator, MixedTypesError
from beam_envlog.operations._expressions._functions import FUNCTIONS, OPERATORS, REDUCTIONS
from beam_envlog.operations._expressions._values import Each, Group, Rows, for_each
from beam_envlog.operations._scores._registry import SCORES

_SCALARS = ("index", "num_steps", "total_reward")
_FIELDS = (
    *("observation", "action", "reward", "discount", "custom_data", *FLAGS),
    *("next_observation", "terminated", "truncated", "return_to_go"),
)
_OVER_ROWS = (*REDUCTIONS, "any", "all", "len", "changes", "diff", "shift")
_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Constant, ast.Name),
    *(ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Load),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
)


class Expression:
    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._root = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            assigns = "=" in text.replace("==", "").replace("<=", "").replace(">=", "").replace("!=", "")
            self.fail("Use == to compare." if assigns else f"It is not an expression ({getattr(error, 'msg', error)}).")
        if sum(1 for _ in ast.walk(self._root)) > MAX_EXPRESSION_NODES:
            self.fail("It is too long. Use a Python function instead.")
        self.scores: set[str] = set()
        self._name_scores()
        nodes = list(ast.walk(self._root))
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        for node in nodes:
            self._check(node, node in called)
        self._nodes = [node for node in nodes if node not in called and not getattr(node, "id", "").startswith(SCORE)]
        self._words = {node.id for node in self._nodes if isinstance(node, ast.Name)}

    def fail(self, cause: str) -> NoReturn:
        raise UsageError(f"Bad expression {self.text!r}. {cause}") from None

    def _name_scores(self) -> None:
        """Makes one name of each `score.NAME`. The word alone is still a field, as some games have one."""

        def named(node: Any) -> Any:
            if not isinstance(node, ast.AST) or len(path := _mentioned(node) or ()) != 2 or path[0] != "score":
                return node
            if (name := str(path[1])) not in SCORES:
                self.fail(f"{name} is no score. {_suggestion(name, SCORES)} For a field, write steps.score.{name}.")
            self.scores.add(name)
            return ast.Name(SCORE + name, ast.Load())

        for parent in list(ast.walk(self._root)):
            for key, child in ast.iter_fields(parent):
                setattr(parent, key, list(map(named, child)) if isinstance(child, list) else named(child))

    def _check(self, node: ast.AST, is_called: bool) -> None:
        if isinstance(node, ast.operator | ast.unaryop) and type(node) not in OPERATORS:
            self.fail("Use and, or and not rather than operators on bits.")
        if not isinstance(node, _SYNTAX):
            self.fail(f"{type(node).__name__} is not allowed. Use a Python function instead.")
        if is_called and getattr(node, "id", None) not in FUNCTIONS:
            name = getattr(node, "id", None) or getattr(node, "attr", "")
            self.fail(
                f"{ast.unparse(node)} is not a function here; write one as max(reward). {_suggestion(name, FUNCTIONS)}"
            )
        if isinstance(node, ast.Name) and node.id in ("true", "false", "none"):
            self.fail(f"{node.id} is not a name here. Did you mean {node.id.title()!r}?")
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in REDUCTIONS and len(node.args) == 1:
            names = {item.id for item in ast.walk(node.args[0]) if isinstance(item, ast.Name)} - FUNCTIONS.keys()
            scalars = {*_SCALARS, *(SCORE + name for name in self.scores)}
            if names and names <= scalars and not isinstance(node.args[0], ast.List | ast.Tuple):
                self.fail(f"{ast.unparse(node)} sees one episode, not all. To keep the best, use `TopEpisodes`.")
        if isinstance(node, ast.Attribute) and node.attr.startswith("__"):
            self.fail(f"{node.attr} is not a field.")
        if isinstance(node, ast.Compare) and getattr(node.left, "id", None) == "ending":
            if bare := [item.id for item in ast.walk(node) if isinstance(item, ast.Name) and item.id in ENDINGS]:
                self.fail(f"Text needs quotes: '{bare[0]}'.")
            for value in (item.value for item in ast.walk(node) if isinstance(item, ast.Constant)):
                if value not in ENDINGS:
                    self.fail(f"{value!r} is not an ending. {_suggestion(str(value), ENDINGS)}")

    @property
    def names(self) -> set[str]:
        """The step fields and the metadata that it mentions, as `observation/x` and `metadata/y`."""
        paths = (
            path for path in map(_mentioned, self._nodes) if path and (path[0] not in FACTS or path[0] == METADATA)
        )
        names = {_tree.name_of(path[path[0] == "steps" :]) for path in paths}
        return {name for name in names - {"", "metadata"} if not any(other.startswith(f"{name}/") for other in names)}

    @property
    def facts(self) -> set[str]:
        """What it mentions of an episode besides its fields, such as `total_reward`."""
        return self._words & set(FACTS)

    @property
    def unusual_words(self) -> set[str]:
        """The fields that it names without `steps.`, and that may as well be misspelt facts or text without quotes."""
        return self._words - {*FACTS, *_FIELDS, "steps"}

    def require_words(self, block: Block) -> None:
        """For an episode that comes alone, so that no other can show what such a word means."""
        if self.scores:
            self.fail("A score compares an episode with the others. Use it in Episodes.where or Episodes.apply.")
        for word in sorted(self.unusual_words):
            if not any(_tree.find(tree, word) for tree in block.trees):
                self.fail(not_a_name(word, block.trees[0]))

    @property
    def sees_whole_episode(self) -> bool:
        """Whether its value for one row depends on other rows."""
        if self.scores or self.facts & {*_SCALARS[1:], "ending", "final_step"}:
            return True
        picks_rows = any(isinstance(node, ast.Subscript) and _picks_rows(node.slice) for node in self._nodes)
        return bool(self._words - set(FACTS)) and (picks_rows or not self.functions.isdisjoint(_OVER_ROWS))

    def constant_index(self) -> Any:
        """What stands in the brackets of an expression such as `x[:, 0]`, or None if that is not written out."""
        body = self._root.body
        if not isinstance(body, ast.Subscript) or not isinstance(body.value, ast.Name) or len(self._words) > 1:
            return None
        return Evaluator(None, per_row=True).evaluate(body.slice)  # type: ignore[arg-type]

    def results(self, block: Block, per_row: bool) -> Iterator[tuple[Block, Any]]:
        """Yields runs of the block's episodes, each with its value."""
        try:
            with np.errstate(all="ignore"):
                value = Evaluator(block, per_row).evaluate(self._root.body)
        except MixedTypesError:
            parts = list(block.runs())
        except Error:
            raise
        except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
            if len(block) == 1:
                self.fail(f"On episode {block.fact('index')[0]}: {str(error).rstrip('.?')}.")
            # Alone, an episode may never reach the part that failed.
            parts = [block.take([slot]) for slot in range(len(block))]
        else:
            yield block, value
            return
        for part in parts:
            yield from self.results(part, per_row)

    def by_episode(self, block: Block, constant_rows: bool = True, as_texts: bool = False) -> list[Any]:
        """One value for each episode. With `constant_rows`, a field that stays the same all through gives that.

        With `as_texts`, a field that numbers its texts gives those, as their numbers depend on the other sources.
        """
        found: list[Any] = []
        for part, value in self.results(block, per_row=False):
            labels = value.labels if as_texts and isinstance(value, Each | Rows) else ()
            if constant_rows and isinstance(value, Rows) and not FUNCTIONS["changes"](value).values.any():
                value = for_each(lambda rows: rows[0] if len(rows) else None, value)
            if isinstance(value, Rows):
                self.fail(
                    "It gives a value for each step, not one boolean or number. "
                    "Wrap it in any(...), all(...) or mean(...), or take one step with [0]."
                )
            if isinstance(value, Group):
                self.fail("It gives a group of fields, not one boolean or number. Name one field in it.")
            values = value.values if isinstance(value, Each) else [value] * len(part)
            found += [(_tasks.as_texts([own], labels) or [own])[0] for own in values] if labels else values
        return found

    def holds_for(self, block: Block) -> Array:
        values = self.by_episode(block, constant_rows=False)
        for value in values:
            if not isinstance(value, bool | np.bool_ | None):
                if isinstance(value, np.ndarray) and value.ndim:
                    self.fail("It gives several values, not one boolean. Wrap it in any(...), all(...) or mean(...).")
                self.fail(
                    f"It gives {np.asarray(value, object).tolist()!r}, not one boolean. Compare it with something."
                )
        return np.array(values, bool)

    def holds_by_row(self, block: Block) -> Array:
        """False on filler and on nulls."""
        parts = []
        for part, value in self.results(block, per_row=True):
            if isinstance(value, Rows):
                marks = value.values
            else:
                own = value.values if isinstance(value, Each) else [value] * len(part)
                arrays = (np.asarray(False if item is None else item) for item in own)
                marks = np.concatenate([a if a.ndim else a.repeat(size) for a, size in zip(arrays, part.lengths)])
            if marks.dtype != bool or marks.shape != (part.num_rows,):
                self.fail("It must give one boolean for each step, as reward > 0 or observation[:, 0] > 1 do.")
            parts.append(marks & value.valid if isinstance(value, Rows) and value.valid is not None else marks)
        return np.concatenate(parts)

    @property
    def functions(self) -> set[str]:
        return {getattr(node.func, "id", "") for node in ast.walk(self._root) if isinstance(node, ast.Call)}

    @property
    def has_difference(self) -> bool:
        """Whether it subtracts rows from their neighbours."""
        differences = (node for node in self._nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub))
        return "diff" in self.functions or any(_is_of_neighbours(node) for node in differences)

    @property
    def uses_all_steps(self) -> bool:
        """Whether it mentions `steps` other than to look up one field."""
        paths = list(filter(None, map(_mentioned, ast.walk(self._root))))
        return paths.count(("steps",)) > sum(len(path) == 2 and path[0] == "steps" for path in paths)

    @property
    def has_condition(self) -> bool:
        return "where" in self.functions or any(isinstance(n, ast.Compare | ast.IfExp) for n in ast.walk(self._root))

    def columns(self, block: Block) -> Iterator["Computed"]:
        """Yields runs of episodes, each with a column or a group."""
        for part, value in self.results(block, per_row=True):
            if isinstance(value, Group):
                name = _tree.name_of(value.path)
                notes = {own[len(name) :]: note for own, note in part.legend.notes if own.startswith(f"{name}/")}
                yield Computed(part, value.tree, part.legend.goes_with_action(value.path), notes)
            elif isinstance(value, Rows):
                note = Note(labels=value.labels, dimensions=value.names, groups=_groups.of_members(value.members))
                yield Computed(part, _with_nulls(value, part), value.goes_with_action, {"": note}, value.members)
            else:
                own = value.values if isinstance(value, Each) else [value]
                column = _columns.from_values([list(item) if isinstance(item, tuple) else item for item in own])
                counts = part.lengths if isinstance(value, Each) else part.num_rows
                repeated = _tree.map_leaves(functools.partial(np.repeat, repeats=counts, axis=0), column)
                yield Computed(part, repeated, False, {})


class Computed(NamedTuple):
    block: Block
    column: Tree
    goes_with_action: bool
    notes: dict[str, Note]  # Each key is what follows the name of the field that is set: nothing, or a path.
    members: _groups.Members = ()


def _with_nulls(rows: Rows, block: Block) -> Array:
    if rows.valid is None:
        return rows.column
    is_null = ~rows.valid
    is_null[block.filler_rows] &= not rows.goes_with_action
    if not is_null.any():
        return rows.column
    return _columns.object_array([None if null else value for null, value in zip(is_null, rows.column)])


def not_a_name(word: str, fields: Iterable[Any]) -> str:
    return f"{word} is not a name here. {_suggestion(word, (*FACTS, *map(str, fields)))} Text needs quotes."


def _is_of_neighbours(difference: ast.BinOp) -> bool:
    sides = [list(ast.walk(side)) for side in (difference.left, difference.right)]
    fields = [{getattr(node, "id", None) for node in side} - {None, *FUNCTIONS} for side in sides]
    return fields[0] == fields[1] and any(getattr(node, "id", None) == "shift" for side in sides for node in side)


def _picks_rows(key: ast.AST) -> bool:
    first = key.elts[0] if isinstance(key, ast.Tuple) and key.elts else key
    return ast.unparse(first) not in (":", "...") and not isinstance(getattr(first, "value", None), str)


def _mentioned(node: ast.AST) -> Path | None:
    match node:
        case ast.Name(id=name):
            return (name,)
        case ast.Attribute(value=holder, attr=key) | ast.Subscript(value=holder, slice=ast.Constant(value=str(key))):
            return (*path, key) if (path := _mentioned(holder)) else None
    return None


parse = functools.lru_cache(maxsize=64)(Expression)
