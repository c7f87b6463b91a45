"""`Normalizer`, which takes a policy's values from the robot's and back, and its file."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._model._groups import FORMS
from beam_envlog._normalizing._quaternions import Array
from beam_envlog._normalizing._relative import Pair
from beam_envlog._normalizing._scale import Scale
from beam_envlog.errors import UsageError

SOURCE = "source"
EVERY_SOURCE = ""
_TFDS_VERSION = re.compile(r"/\d+\.\d+\.\d+$")
_FORMAT, _VERSION = "beam_envlog.Normalizer", 1


class Field(NamedTuple):
    """A field that is changed, or that an action is relative to."""

    shape: tuple[int, ...]  # This is of one row.
    dtype: str
    offsets: tuple[int, ...] | None  # A field with None has no axis of rows.
    dimensions: tuple[str, ...] = ()
    rotations: tuple[str, ...] = ()  # Each says where one lies, and its form.


class Rule(NamedTuple):
    """What is done to the values of one source, or of all."""

    pairs: tuple[Pair, ...]
    scales: Mapping[str, Scale]


Changer = Callable[[Rule, dict[str, Array]], dict[str, Array]]


class Normalizer:
    """Makes actions relative and scales values as some samples do, and undoes that. It needs NumPy alone.

    `Samples.normalizer` gives one. Nothing is ever clipped, so `invert` gives back whatever `apply` was given.

        normalizer = Normalizer.load("norm.json")
        seen = normalizer.apply({"observation/state": state})
        actions = normalizer.invert(seen | {"action": policy(seen)})["action"]
    """

    def __init__(self, method: str | None, fields: Mapping[str, Field], rules: Mapping[str, Rule]) -> None:
        self._method, self._fields, self._rules = method, dict(fields), dict(rules)
        self._found_sources: dict[str, str] = {}

    def __repr__(self) -> str:
        is_relative = any(rule.pairs for rule in self._rules.values())
        sources = f"for {', '.join(self._rules)}" * (EVERY_SOURCE not in self._rules)
        said = ", ".join(filter(None, ("relative" * is_relative, self._method, sources)))
        return f"<Normalizer of {', '.join(self._fields)}: {said}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Normalizer) and self._as_json() == other._as_json()

    def apply(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A sample or a batch as the policy sees it. Fields may be missing, and those that it does not know pass
        through.

        A relative action needs its state. With `per_source` it needs `source` too: the end of a source's path, or one
        for each sample of a batch.
        """
        return self._changed(values, self._applied)

    def invert(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The robot's own values, from those that `apply` or a policy gave. A chunk may have any length.

        A relative action needs the state as `apply` gave it. If you clip that for the policy, pass the unclipped one.
        """
        return self._changed(values, self._inverted)

    def _applied(self, rule: Rule, values: dict[str, Array]) -> dict[str, Array]:
        self._move(rule, values, Pair.relative)
        return {name: rule.scales[name].applied(own) if name in rule.scales else own for name, own in values.items()}

    def _inverted(self, rule: Rule, values: dict[str, Array]) -> dict[str, Array]:
        values = {name: rule.scales[name].inverted(own) if name in rule.scales else own for name, own in values.items()}
        self._move(rule, values, Pair.absolute)
        return values

    def _move(self, rule: Rule, values: dict[str, Array], move: Callable[[Pair, Array, Array], Array]) -> None:
        for pair in (own for own in rule.pairs if own.action in values):
            whole = values[pair.action]
            own, origin = self._operands(pair, values)
            own[..., pair.dimensions] = move(pair, own[..., pair.dimensions], origin)
            values[pair.action] = own.reshape(whole.shape)

    def _operands(self, pair: Pair, values: Mapping[str, Array]) -> tuple[Array, Array]:
        """The whole action with flat rows, and the pair's part of the present state with as many axes."""
        if pair.state not in values:
            raise UsageError(f"{pair.action} is relative to {pair.state}. Give that too.")
        action, state = (
            (own := values[name]).reshape(*own.shape[: own.ndim - len(shape)], math.prod(shape))
            for name, shape in ((name, self._fields[name].shape) for name in (pair.action, pair.state))
        )
        if offsets := self._fields[pair.state].offsets:
            may_be_batch = state.ndim == 2 and action.ndim > 2 and len(action) == len(state)
            if state.shape[-2:-1] != (len(offsets),) or may_be_batch:
                raise UsageError(
                    f"{pair.state} has the shape {list(values[pair.state].shape)}, and in training it had a row for "
                    f"each of the offsets {list(offsets)}. Give it those rows."
                )
            state = state[..., offsets.index(0), :]
        batch = state.shape[:-1]
        if action.shape[:-1][: len(batch)] != batch:
            raise UsageError(
                f"{pair.state} is a batch of the shape {list(batch)}, and {pair.action} has the shape "
                f"{list(values[pair.action].shape)}. Give both the same leading axes."
            )
        return action, state[..., pair.state_dimensions].reshape(*batch, *[1] * (action.ndim - state.ndim), -1)

    def _changed(self, given: Mapping[str, Any], change: Changer) -> dict[str, Any]:
        values = {name: self._numbers(name, own) for name, own in given.items() if name in self._fields}
        if not values:
            raise UsageError(f"None of the fields {', '.join(self._fields)} is given. Give each under its full name.")
        if EVERY_SOURCE in self._rules:
            values = change(self._rules[EVERY_SOURCE], values)
        elif SOURCE not in given:
            raise UsageError(f"Each source has its own scale. Give {SOURCE!r} too: one of {', '.join(self._rules)}.")
        elif np.ndim(given[SOURCE]) == 0:
            values = change(self._rules[self._source(str(given[SOURCE]))], values)
        else:
            self._change_by_source(np.array([self._source(str(own)) for own in given[SOURCE]]), values, change)
        return {**given, **{name: np.asarray(own, self._fields[name].dtype)[()] for name, own in values.items()}}

    def _change_by_source(self, sources: Array, values: dict[str, Array], change: Changer) -> None:
        for name, own in values.items():
            if own.shape[: own.ndim - len(self._fields[name].shape)][:1] != sources.shape:
                raise UsageError(
                    f"{len(sources)} sources are given, and {name} has the shape {list(own.shape)}. Give one for each "
                    "sample of the batch, or one text for all."
                )
        for source in set(sources.tolist()):
            rows = sources == source
            for name, own in change(self._rules[source], {name: own[rows] for name, own in values.items()}).items():
                values[name][rows] = own

    def _numbers(self, name: str, given: Any) -> Array:
        """A copy, which may be changed."""
        shape = self._fields[name].shape
        try:
            values = np.asarray(given)
            values = values.astype(np.float64, casting="same_kind")
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name} must be numbers of one shape, on the CPU ({error}).") from None
        if values.shape[max(values.ndim - len(shape), 0) :] != shape:
            raise UsageError(f"{name} has the shape {list(values.shape)}, and in training a row had {list(shape)}.")
        return values

    def _source(self, name: str) -> str:
        """The file has only the ends of the paths, as the data is elsewhere on a robot."""
        if name not in self._found_sources:
            path = "/" + _slashed(name)
            ends = [own for own in self._rules if path.endswith(f"/{own}")]
            found = [max(ends, key=len)] if ends else [own for own in self._rules if _is_called(own, path)]
            if len(found) != 1:
                raise UsageError(f"{name!r} is not one of the sources that have a scale: {', '.join(self._rules)}.")
            self._found_sources[name] = found[0]
        return self._found_sources[name]

    def _as_json(self) -> dict[str, Any]:
        def of_rule(rule: Rule) -> dict[str, Any]:
            scales = {name: {key: own.tolist() for key, own in s._asdict().items()} for name, s in rule.scales.items()}
            return {"relative": [pair._asdict() for pair in rule.pairs], "scales": scales}

        described = {"format": _FORMAT, "version": _VERSION, "method": self._method}
        described |= {"fields": {name: field._asdict() for name, field in self._fields.items()}}
        if EVERY_SOURCE in self._rules:
            return described | of_rule(self._rules[EVERY_SOURCE])
        return described | {"sources": {source: of_rule(rule) for source, rule in self._rules.items()}}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as plain JSON. Keep that with the policy's weights."""
        from beam_envlog._system import _files

        _files.replace(_files.locate(path), json.dumps(self._as_json(), indent=1, allow_nan=False).encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Normalizer":
        """Reads what `save` wrote."""
        remedy = "Write it with samples.normalizer.save."
        try:
            said = json.loads(_read(path))
            if not isinstance(said, dict) or said.get("format") != _FORMAT:
                raise ValueError("it is other JSON")
            if said["version"] > _VERSION:
                remedy = "Upgrade beam-envlog."
                raise ValueError("a later release wrote it")
            fields = {name: Field(**_with_tuples(own)) for name, own in said["fields"].items()}
            rules = {source: _rule(own, fields) for source, own in said.get("sources", {EVERY_SOURCE: said}).items()}
            return cls(said["method"], fields, rules)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"{os.fspath(path)}: cannot read a normalizer ({cause}). {remedy}") from None


def _read(path: str | os.PathLike[str]) -> bytes:
    if "://" not in os.fspath(path):
        return Path(path).expanduser().read_bytes()
    from beam_envlog._system import _files  # The stores need more than NumPy.

    return _files.read(_files.locate(path))


def short_names(sources: Collection[str]) -> dict[str, str]:
    """The shortest end of each path that tells it from the others. The version that TFDS adds is no name."""
    paths = {source: _slashed(source).split("/") for source in sources}
    counts = Counter(tuple(parts[start:]) for parts in paths.values() for start in range(len(parts)))

    def shortest(parts: list[str]) -> str:
        ends = ("/".join(parts[start:]) for start in reversed(range(len(parts))) if counts[(*parts[start:],)] == 1)
        return next((end for end in ends if not _TFDS_VERSION.fullmatch(f"/{end}")), "/".join(parts))

    return {source: shortest(parts) for source, parts in paths.items()}


def _slashed(source: str) -> str:
    return source.replace("\\", "/").strip("/") or "unnamed"


def _is_called(end: str, path: str) -> bool:
    return any(f"/{own}".endswith(path) for own in (end, _TFDS_VERSION.sub("", end)))


def _with_tuples(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in entries.items()}


def _rule(said: Mapping[str, Any], fields: Mapping[str, Field]) -> Rule:
    pairs = tuple(Pair(**_with_tuples(own)) for own in said["relative"])
    scales = {
        name: Scale(*(np.array(own[key], float) for key in Scale._fields)) for name, own in said["scales"].items()
    }
    for name, scale in scales.items():
        shape = fields[name].shape
        if any(own.shape not in (shape, shape[-1:], ()) or not np.isfinite(own).all() for own in scale):
            raise ValueError(f"the scale of {name} does not fit its shape")
    for pair in pairs:
        sides = (pair.action, pair.dimensions, pair.rotation), (pair.state, pair.state_dimensions, pair.state_rotation)
        for name, places, form in sides:
            width = len(FORMS[form or ""]) if pair.rotation else len(pair.dimensions)
            if len(places) != width or not set(places) <= set(range(math.prod(fields[name].shape))):
                raise ValueError(f"the relative dimensions of {name} do not fit its shape")
    return Rule(pairs, scales)
