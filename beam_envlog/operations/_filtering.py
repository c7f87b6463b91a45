"""Decides which episodes to keep."""

from beam_envlog._model._episode import Episode
from beam_envlog._write._options import stable_fraction
from beam_envlog.operations._common import within_unit
from beam_envlog.operations._expression import parse


def matches(episode: Episode, expression: str) -> bool:
    """Evaluates a filter expression such as `"num_steps > 10 and max(reward) > 0"`."""
    return parse(expression).holds_for(episode)


def in_sample(episode: Episode, fraction: float, seed: int = 0) -> bool:
    """Picks about `fraction` of all episodes by their ids. A larger fraction with the same seed keeps them all."""
    within_unit(fraction=fraction)
    return stable_fraction(episode, f"sample {seed}") < fraction
