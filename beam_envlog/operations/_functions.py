"""Makes the plain function of an operation, with the arguments and the docstring of its class."""

import inspect
import re
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog.operations._editing._filling import FillField
from beam_envlog.operations._expressions._expression import parse
from beam_envlog.operations._operation import Operation
from beam_envlog.operations._picking._filtering import FilterEpisodes

P = ParamSpec("P")
T = TypeVar("T")


def results(operation: Operation, episode: Episode) -> list[Episode]:
    for text in operation.uses.expressions:
        parse(text).require_words(block_of(episode))
    return [result for block in operation.apply(block_of(episode)) for result in episodes_of(block)]


def with_example(operation_class: Any, rewrite: Callable[[str], str]) -> str:
    """The class's docstring, whose last line makes the operation. `rewrite` gets the arguments on that line."""
    pattern = rf"^ *{operation_class.__name__}\((.*)\)\Z"
    return re.sub(pattern, lambda match: f"    {rewrite(match[1])}", inspect.getdoc(operation_class) or "", flags=re.M)


def _function(
    make: Callable[P, Operation], name: str, finish: Callable[[list[Episode]], T], returns: Any
) -> Callable[Concatenate[Episode, P], T]:
    def function(episode: Episode, *arguments: P.args, **keywords: P.kwargs) -> T:
        return finish(results(make(*arguments, **keywords), episode))

    first = inspect.Parameter("episode", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Episode)
    signature = inspect.Signature([first, *inspect.signature(make).parameters.values()], return_annotation=returns)
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = name
    function.__module__ = __package__
    function.__doc__ = with_example(make, lambda given: f"{name}({', '.join(filter(None, ['episode', given]))})")
    return function  # type: ignore[return-value]  # It also takes the episode as a keyword.


def giving_one(make: Callable[P, Operation], name: str) -> Callable[Concatenate[Episode, P], Episode]:
    return _function(make, name, lambda found: found[0], Episode)


def giving_one_or_none(make: Callable[P, Operation], name: str) -> Callable[Concatenate[Episode, P], Episode | None]:
    return _function(make, name, lambda found: next(iter(found), None), Episode | None)


def giving_all(make: Callable[P, Operation], name: str) -> Callable[Concatenate[Episode, P], list[Episode]]:
    return _function(make, name, list, list[Episode])


def giving_whether(make: Callable[P, Operation], name: str) -> Callable[Concatenate[Episode, P], bool]:
    return _function(make, name, bool, bool)


def matches(episode: Episode, expression: str) -> bool:
    """Evaluates a filter expression such as `"num_steps > 10 and max(reward) > 0"`.

    matches(episode, "total_reward > 0")
    """
    return bool(results(FilterEpisodes(expression), episode))


def fill_field(episode: Episode, field: str, like: Episode | None = None) -> Episode:
    """Does what `FillField` does. `like` is an episode that has the field, for one that lacks it altogether.

    fill_field(episode, "reward")
    """
    fill = FillField(field)
    return results(fill if like is None else fill.fitted([fill.look(block_of(like))]), episode)[0]
