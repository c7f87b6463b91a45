"""What `stats` says of each score: its spread, its worst episodes, and how closely it follows the length."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._model._numbers import Numbers
from beam_envlog.operations._scores._registry import SCORES
from beam_envlog.operations._scores._score import Table
from beam_envlog.operations._scores._scoring import Scored

_LISTED_IDS = 20
_EXACT_EPISODES = 1 << 17
_LEAST_FOR_CORRELATION = 5


def of_scores(scores: Mapping[str, Scored], table: Table) -> dict[str, Any]:
    found = {}
    for name, scored in scores.items():
        score, has_value = SCORES[name], ~np.isnan(scored.values)
        values, ids = scored.values[has_value], table["id"][has_value]
        (numbers := Numbers((), _EXACT_EPISODES)).add(values)
        worst = np.argsort({"high": -values, "low": values, "far": -np.abs(values)}[score.worst], kind="stable")
        found[name] = {
            "unit": score.unit,
            "meaning": score.meaning,
            "count": len(values),
            **numbers.result(),
            "worst": [{"id": ids[row], "value": float(values[row])} for row in worst[:_LISTED_IDS].tolist()],
            "length_correlation": rank_correlation(values, table["num_steps"][has_value]),
            "reasons": dict(Counter(scored.reasons[~has_value].tolist()).most_common(_LISTED_IDS)),
        }
    return found


def rank_correlation(a: Array, b: Array) -> float | None:
    """Spearman's. It is None for very few values, and where one side has only one."""
    if len(a) < _LEAST_FOR_CORRELATION or a.min() == a.max() or b.min() == b.max():
        return None
    return float(np.corrcoef(_ranks(a), _ranks(b))[0, 1])


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[places])
