"""A few numbers for each episode, from which the suspects are named once all episodes are known."""

from collections import Counter
from typing import Any

import numpy as np

from beam_envlog._analysis.statistics import _spreads
from beam_envlog._analysis.statistics._symptoms import Symptoms
from beam_envlog._model import _columns, _facts
from beam_envlog._model._columns import Array
from beam_envlog.operations._scores import _scoring, _values
from beam_envlog.operations._scores._evidence import Evidence
from beam_envlog.operations._scores._registry import SCORES, SUSPECTS
from beam_envlog.operations._scores._score import Seen

KINDS = {name: kind.label for name, kind in SUSPECTS.items()}
MOST_EPISODES = 1 << 19
_MOST_MARKED = 1000  # This many suspects of each kind are kept whatever the sample.
_LISTED_IDS = 20
_LEAST_FOR_OUTLIERS = 10


class Register:
    """Past `MOST_EPISODES` it keeps a sample, drawn by the steps' digest so that duplicates stay together."""

    def __init__(self) -> None:
        self.parts: list[dict[str, Array]] = []
        self.counts: Counter[str] = Counter()
        self._held = self.halvings = 0
        self.scored: dict[str, _scoring.Scored] = {}  # These go with the rows of the table that was last `judged`.
        self._judged: tuple[dict[str, Array], list[str]] | None = None

    def add(self, seen: Seen, symptoms: Symptoms) -> None:
        block, summaries = seen.block, _scoring.measured(SCORES.values(), seen)
        facts = {name: block.fact(name) for name in ("origin", "first_step", "id", "num_steps", "total_reward")}
        marks = {kind: _columns.is_present(evidence) for kind, evidence in symptoms.evidence.items()}
        self.counts.update({kind: int(own.sum()) for kind, own in marks.items()})
        evidence = np.full(len(block), None, object)  # A suspect has a dict by kind here.
        for slot in np.flatnonzero(np.any(list(marks.values()), axis=0)).tolist():
            evidence[slot] = {kind: own[slot] for kind, own in symptoms.evidence.items() if own[slot]}
        motion = {"motion": symptoms.motions, "motion_field": symptoms.motion_fields}
        self._hold([summaries | facts | marks | motion | {"digest": symptoms.digests, "evidence": evidence}])

    def merge(self, other: "Register") -> None:
        self.counts.update(other.counts)
        self.halvings = max(self.halvings, other.halvings)
        self._hold(other.parts)

    def _hold(self, parts: list[dict[str, Array]]) -> None:
        self.parts += parts
        self._judged = None
        self._held += sum(len(part["id"]) for part in parts)
        if self._held > MOST_EPISODES + len(KINDS) * _MOST_MARKED:
            self._table()

    def _table(self) -> dict[str, Array]:
        """In index order, and with no more rows than may be held."""
        table = _scoring.joined(self.parts)
        order = np.lexsort((table["digest"], table["first_step"], table["origin"]))
        table = {name: values[order] for name, values in table.items()}
        while self._is_sampled(table).sum() > MOST_EPISODES and self.halvings < 63:
            self.halvings += 1
        kept = self._is_sampled(table)
        for kind in self.counts:
            kept[np.flatnonzero(table[kind])[:_MOST_MARKED]] = True
        self.parts, self._held = [{name: values[kept] for name, values in table.items()}], int(kept.sum())
        return self.parts[0]

    def _is_sampled(self, table: dict[str, Array]) -> Array:
        return np.asarray(table["digest"] % np.uint64(1 << self.halvings) == 0)

    def judged(self) -> tuple[dict[str, Array], list[str]]:
        """The table with a bool for every kind, and the traits that all episodes have, which mark none."""
        self._judged = self._judged or self._judge()
        return self._judged

    def _judge(self) -> tuple[dict[str, Array], list[str]]:
        if not self.parts:
            return {
                name: np.zeros(0, bool) for name in (*KINDS, "id", "origin", "first_step", "num_steps", "total_reward")
            }, []
        table = dict(self._table())
        _, firsts, places = np.unique(table["digest"], return_index=True, return_inverse=True)
        table["original"] = firsts[places]
        table["duplicate"] = table["original"] != np.arange(len(places))
        motions = table["motion"][np.isfinite(table["motion"])].clip(0)
        table["motionless"] = table["motion"] <= (0.01 * np.median(motions) if len(motions) else -1)
        table["outlying_length"] = _outliers(np.log(table["num_steps"]), 1.5, np.log(1.6))
        table["outlying_return"] = _outliers(table["total_reward"], 10, 0)
        self.scored = _scoring.judged(SCORES.values(), table)
        table["evidence"] = table["evidence"].copy()
        table |= {kind: np.zeros(len(places), bool) for kind in KINDS if kind not in table}
        for name, scored in self.scored.items():
            if kind := SCORES[name].suspect:
                for row, found in scored.suspects.items():
                    table[kind.name][row] = True
                    table["evidence"][row] = {kind.name: found} | (table["evidence"][row] or {})
        table["near_duplicate"] &= ~table["duplicate"]
        traits = [name for name, kind in SUSPECTS.items() if kind.may_be_trait and table[name].all()]
        return table | {kind: np.zeros(len(table["id"]), bool) for kind in traits}, traits

    def score_columns(self) -> dict[str, list[float | None]]:
        """For the rows of the judged table."""
        self.judged()
        return {name: _values.listed(self.scored[name].values) if self.scored else [] for name in SCORES}

    def result(self) -> dict[str, Any]:
        table, traits = self.judged()
        explain = Explainer(table)
        counts = {kind: int(table[kind].sum()) for kind in KINDS} | {
            k: n for k, n in self.counts.items() if k not in traits
        }
        return {
            "suspects": {
                kind: {
                    "count": count,
                    "ids": list(dict.fromkeys(table["id"][table[kind]][:_MOST_MARKED]))[:_LISTED_IDS],
                    "evidence": [
                        {"id": table["id"][row], **explain(row, kind).as_json()}
                        for row in np.flatnonzero(table[kind])[:_LISTED_IDS].tolist()
                    ],
                }
                for kind, count in counts.items()
                if count
            },
            "shared_traits": traits,
            "scores": _spreads.of_scores(self.scored, table),
            **{key: value for scored in self.scored.values() for key, value in scored.pooled.items()},
            "compared_episodes": len(table["id"]),
        }


class Explainer:
    """Gives the evidence for a row of a judged table, also of the kinds that only a comparison shows."""

    def __init__(self, table: dict[str, Array]) -> None:
        self._table = table
        self._middles: dict[str, Array] = {}

    def _middle(self, name: str) -> Array:
        """The bounds of the middle four fifths, and between them the median."""
        if name not in self._middles:
            values = self._table[name]
            self._middles[name] = np.quantile(values[np.isfinite(values)], [0.1, 0.5, 0.9], method="nearest")
        return self._middles[name]

    def __call__(self, row: int, kind: str) -> Evidence:
        table = self._table
        if kind == "duplicate":
            original = _facts.full_id(*(table[name][table["original"][row]] for name in ("id", "first_step")))
            return Evidence(f"it has the same steps as {original}", repeats=original)
        if kind == "motionless" and table["motion"][row] < 0:
            return Evidence("its action is zero at every step", table["motion_field"][row])
        if kind == "motionless":
            usual = max(self._middle("motion")[1], 0)
            sizes = f"{table['motion'][row]:.3g}, and that of the median episode over {usual:.3g}"
            return Evidence(f"its state ranges over {sizes}", table["motion_field"][row])
        if kind == "outlying_length":
            low, _, high = self._middle("num_steps")
            return Evidence(f"it has {table['num_steps'][row]:,} steps, and most have {low:,} to {high:,}")
        if kind == "outlying_return":
            low, _, high = self._middle("total_reward")
            return Evidence(
                f"its return is {table['total_reward'][row]:.4g}, and most are {low:.4g} to {high:.4g}", "reward"
            )
        found: Evidence = table["evidence"][row][kind]
        return found

    def of_row(self, row: int) -> list[dict[str, Any]]:
        return [{"kind": kind, **self(row, kind).as_json()} for kind in KINDS if self._table[kind][row]]


def _outliers(values: Array, reach: float, least_spread: float) -> Array:
    """Those beyond the middle four fifths by more than `reach` times its width."""
    finite = values[np.isfinite(values)]
    if len(finite) < _LEAST_FOR_OUTLIERS:
        return np.zeros(len(values), bool)
    low, high = np.quantile(finite, 0.1, method="higher"), np.quantile(finite, 0.9, method="lower")
    # A rare success, or a rare failure, must not count as an outlier.
    margin = reach * max(high - low, least_spread) or max(abs(high), 1)
    return np.asarray(np.isfinite(values) & ((values < low - margin) | (values > high + margin)))
