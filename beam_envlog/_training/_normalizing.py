"""Makes the `Normalizer` of some samples, or checks that a given one fits them."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from beam_envlog._model import _groups, _roles, _rotations, _splits, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import agreed_names
from beam_envlog._model._numbers import Numbers, dimensions_of
from beam_envlog._model._roles import ACTION, OBSERVATION, STATE
from beam_envlog._normalizing import _normalizer, _pairing, _relative
from beam_envlog._normalizing._normalizer import EVERY_SOURCE, Field, Normalizer, Rule
from beam_envlog._normalizing._pairing import Vector
from beam_envlog._normalizing._relative import Pair
from beam_envlog._normalizing._scale import METHODS, Scale
from beam_envlog._system._flags import dimension_range
from beam_envlog._training._fields import PAD_SUFFIX, SMALL_ROW_BYTES, SOURCE, AskedField
from beam_envlog._training._gathering import Gathered
from beam_envlog._training._meanings import Meaning
from beam_envlog._training._order import Pool
from beam_envlog.errors import UsageError
from beam_envlog.operations._converting._normalizing import Normalize
from beam_envlog.operations._operation import Operation

if TYPE_CHECKING:
    from beam_envlog._training._samples import Samples

Relative = bool | str | Iterable[int]
# The statistics are of all samples while those hold this many values, and beyond that of an even spread of them.
_MOST_VALUES, _LEAST_SAMPLES = 1 << 24, 1 << 13
_EXACT_VALUES = 1 << 16  # Up to this many values in a dimension, its quantiles are exact.
_TRIED_SAMPLES = 2048  # These show in which range the robot has its rotations.
_NEXT = "next_"  # Transitions have this before the name of what follows a state.
_FAR_APART = 5  # A command that is this many times the spread from the state is in another unit or frame.
_SAME_NUMBERS = 1e-3
_ROUNDING_STEPS = 4
_MOST_REPEATED = 1 << 13  # A scale is laid out for a whole window of up to this many values.


@dataclass(frozen=True)
class Wish:
    """What `samples` is asked to do to the values."""

    is_relative: bool
    dimensions: tuple[int, ...] | None  # None stands for the absolute groups.
    method: str | None
    given: Normalizer | None
    per_source: bool

    @classmethod
    def of(
        cls, relative: Relative, normalize: str | Normalizer | None, per_source: bool, operations: Sequence[Operation]
    ) -> "Wish | None":
        dimensions = None if isinstance(relative, bool | np.bool_ | None) else _dimensions(relative)
        is_relative = bool(dimensions or relative)
        if isinstance(normalize, Normalizer):
            has_sources = EVERY_SOURCE not in normalize._rules
            if per_source and not has_sources:
                raise UsageError("The Normalizer has one scale for all sources. Leave `per_source=` out.")
            wish = cls(is_relative, dimensions, None, normalize, has_sources)
        elif normalize is not None and not (isinstance(normalize, str) and normalize in METHODS):
            raise UsageError(
                f"normalize is {' or '.join(map(repr, METHODS))}, or a Normalizer such as Normalizer.load(path), not "
                f"{normalize!r}."
            )
        elif is_relative or normalize:
            wish = cls(is_relative, dimensions, normalize, None, bool(per_source))
        elif per_source:
            raise UsageError("`per_source=` does nothing without `normalize=` or `relative=`.")
        else:
            return None
        for step in (own for own in operations if isinstance(own, Normalize)):
            raise UsageError(
                f"{step.title}: after this step the values are no longer the robot's, so they cannot be made relative "
                "or had back. Leave the step out, and let `normalize=` do the scaling."
            )
        return wish


def _dimensions(relative: Any) -> tuple[int, ...]:
    try:
        parts = relative.split(",") if isinstance(relative, str) else map(str, relative)
        if found := tuple(sorted({place for part in parts for place in dimension_range(part)})):
            return found
    except (TypeError, ValueError):
        pass
    raise UsageError(f"relative is True, or dimensions such as '0:6,7:13', not {relative!r}.")


class Applier:
    """Gives gathered values what `Normalizer.apply` would. What holds for all samples is worked out only once."""

    def __init__(self, normalizer: Normalizer, fields: Sequence[AskedField]) -> None:
        self.normalizer, self._fields = normalizer, [own for own in fields if own.name in normalizer._fields]
        self._scales = {source: self._plain_scales(rule) for source, rule in normalizer._rules.items()}

    def _plain_scales(self, rule: Rule) -> list[tuple[str, Scale, np.dtype[Any]]]:
        """It is empty unless the rule only scales, and each field's type passes the checks of `apply`."""
        found = []
        for field in self._fields:
            known, row = self.normalizer._fields[field.name], field.dtype
            fits = row is not None and row.shape == known.shape and row.base.kind in "biuf" and row.itemsize
            if rule.pairs or not fits or field.name not in rule.scales:
                return []
            scale, shape = rule.scales[field.name], (1, *field.offsets.shape, *known.shape)
            scale = scale.repeated(shape) if math.prod(shape) <= _MOST_REPEATED else scale
            found.append((field.name, scale, np.dtype(known.dtype)))
        return found

    def __call__(self, gathered: Gathered) -> Gathered:
        """It changes `gathered`, and none of its arrays."""
        given: dict[str, str | list[str]] = {}
        if (scales := self._scales.get(EVERY_SOURCE)) is None:
            sources = [str(window[0]) for window in gathered[SOURCE]]
            is_one = len(set(sources)) == 1
            given[SOURCE] = sources[0] if is_one else sources
            scales = self._scales[self.normalizer._source(sources[0])] if is_one else []
        # Only an array surely has its field's type, and all fields of the table come as arrays or none does.
        if scales and isinstance(gathered[scales[0][0]], np.ndarray):
            for name, scale, dtype in scales:
                scale.apply_in_place(own := np.array(gathered[name], np.float64))
                gathered[name] = own.astype(dtype)
            return gathered
        values = {own.name: numbers_of(own, gathered) for own in self._fields}
        changed = self.normalizer.apply(values | given)
        return gathered | {name: changed[name] for name in values}


def numbers_of(field: AskedField, gathered: Gathered) -> Array:
    """Samples whose episodes have unlike types come one by one."""
    values = gathered[field.name]
    if isinstance(values, np.ndarray):
        return values
    try:
        joined = np.array([list(window) if field.offsets.ndim else window[0] for window in values])
        if joined.dtype.kind in "biuf":
            return joined
    except ValueError:
        pass
    raise UsageError(
        f"{field.name} is not numbers of one shape in every row. Leave out the episodes that differ with `where`, or "
        "bring it to one shape with a step `set` or `fill`."
    )


def normalizer_of(samples: "Samples", wish: Wish) -> Normalizer:
    if not len(samples):
        raise UsageError("No row has an action, so there are no samples to make relative or to scale.")
    if wish.per_source and any(own.name == SOURCE and own.offsets.ndim for own in samples._fields):
        raise UsageError(f"With `per_source=`, each sample has one {SOURCE}. Give it the offset 0.")
    survey = _Survey(samples)
    return survey.checked(wish, wish.given) if wish.given else survey.fitted(wish)


class _Survey:
    """Knows what the vectors of some samples are, by a sample of each meaning."""

    def __init__(self, samples: "Samples") -> None:
        self._samples, (every, numbers) = samples, samples._meanings
        self._numbers = np.where(samples._counts > 0, numbers, -1)
        used, firsts = np.unique(self._numbers, return_index=True)
        self._meanings = {number: every[number] for number in used[used >= 0].tolist()}
        self._moving = {name for own in self._meanings.values() for name in _roles.fields(own.roles, STATE, ACTION)}
        for name in (own.name for own in samples._fields if own.name in self._moving and not own.is_even):
            raise UsageError(f"{name} differs in shape, or is missing in places. Make it even with a step `set`.")
        # Each gets a list of offsets, so that its padding is marked.
        asked = [own._replace(offsets=own.offsets.reshape(-1)) for own in samples._fields if self._may_change(own)]
        gathered = samples._with_fields(asked)._gather(samples._firsts[firsts[used >= 0]])
        self._asked, self._types = dict[str, AskedField](), dict[str, np.dtype[Any]]()
        self._narrow: set[str] = set()  # These are no finer than float32 in some source.
        for field in asked:
            first = np.asarray(gathered[field.name][0][0])
            is_vector = first.dtype.kind == "f" and first.ndim < 2 and first.nbytes <= SMALL_ROW_BYTES
            if is_vector or field.name in self._moving:
                dtype = numbers_of(field, gathered).dtype
                if any(np.asarray(window[0]).itemsize < 8 for window in gathered[field.name]):
                    self._narrow.add(field.name)
                self._asked[field.name], self._types[field.name] = field, np.dtype((dtype, first.shape))

    def _may_change(self, field: AskedField) -> bool:
        name = field.name.removeprefix(_NEXT)
        is_observed = (_tree.is_within(name, [OBSERVATION]) or name in self._moving) and field.is_even and field.is_kept
        return not field.picture and (is_observed or field.name in self._moving)

    def _vectors(self, meaning: Meaning, role: str) -> list[Vector]:
        shapes = {name: own.shape for name, own in self._types.items()}
        return [Vector.of(name, meaning.legend, shapes.get(name)) for name in _roles.fields(meaning.roles, role)]

    def _own_pairs(self, meaning: Meaning, wish: Wish) -> set[Pair]:
        actions, states = self._vectors(meaning, ACTION), self._vectors(meaning, STATE)
        try:
            for role, own in ((ACTION, actions), (STATE, states)):
                if own and not any(vector.is_whole for vector in own):
                    raise UsageError(f"`relative=` needs the {role}. Ask for {' and '.join(v.name for v in own)} too.")
            if not wish.dimensions and actions and not any(g.kind for own in actions for g in own.note.groups or ()):
                raise UsageError(
                    "Nothing says which dimensions of the action are positions. Give them, as in `relative='0:6'`, or "
                    "say so with `source_groups='arm=0:6 absolute'`."
                )
            pairs = _pairing.pairs(actions, states, wish.dimensions)
        except UsageError as error:
            raise UsageError(f"{meaning.source}: {error}" if meaning.source else str(error)) from None
        for name in {name for pair in pairs for name in (pair.action, pair.state)} & self._types.keys():
            if len(shape := self._types[name].shape) > 1:
                raise UsageError(
                    f"{name} has the shape {list(shape)} in a row, and `relative=` needs one vector. For several rows, "
                    "give offsets in place of a step that stacks them."
                )
        for name in {pair.state for pair in pairs}:
            if name not in self._asked or 0 not in self._asked[name].offsets:
                raise UsageError(f"The action is relative to {name} in the sample's own row. Ask for it with offset 0.")
        return pairs

    def _pairs(self, meanings: Sequence[Meaning], wish: Wish) -> tuple[Pair, ...]:
        """Sources that share them may differ only where one has padding."""
        each = [self._own_pairs(meaning, wish) for meaning in meanings] if wish.is_relative else []
        every = {pair for own in each for pair in own}
        for meaning, own in zip(meanings, each):
            for pair in sorted(every - own, key=lambda pair: pair[:2]):
                sides = (pair.action, pair.dimensions), (pair.state, pair.state_dimensions)
                if not all(Vector.of(name, meaning.legend, None).is_padding(places) for name, places in sides):
                    other = next(other.source for other, theirs in zip(meanings, each) if pair in theirs)
                    remedy = "Give `per_source=True`" if other != meaning.source else "Give both the same groups"
                    raise UsageError(
                        f"Dimension {pair.dimensions[0]} of {pair.action} is relative to dimension "
                        f"{pair.state_dimensions[0]} of {pair.state} in {other}, and not so in {meaning.source}. "
                        f"{remedy}."
                    )
        return _relative.joined(every)

    def _field(self, name: str) -> Field:
        """It has only the names and rotations on which all sources agree."""
        notes = [own.legend.note(name) for own in self._meanings.values()]
        names = functools.reduce(agreed_names, (note.dimensions for note in notes))
        turns = {_turns(note.groups) for note in notes} - {()}
        asked = next(own.offsets for own in self._samples._fields if own.name == name)
        return Field(
            self._types[name].shape,
            np.promote_types(self._types[name].base, np.float32).name,
            tuple(asked.tolist()) if asked.ndim else None,
            names or (),
            turns.pop() if len(turns) == 1 else (),
        )

    def _floats(self) -> list[str]:
        return [name for name, own in self._types.items() if own.base.kind == "f"]

    def fitted(self, wish: Wish) -> Normalizer:
        names = _normalizer.short_names({own.source for own in self._meanings.values()})
        members: dict[str, list[int]] = {}
        for number, meaning in self._meanings.items():
            members.setdefault(names[meaning.source] if wish.per_source else EVERY_SOURCE, []).append(number)
        pairs = {key: self._pairs([self._meanings[n] for n in own], wish) for key, own in sorted(members.items())}
        if wish.is_relative and not any(pairs.values()):
            raise UsageError(
                "No dimension of the action is absolute, but for grippers, so none can be made relative. Leave "
                "`relative=` out, or correct the groups with `source_groups=`."
            )
        paired = {name for own in pairs.values() for pair in own for name in (pair.action, pair.state)}
        changed = paired.union(self._floats() if wish.method else ())
        if not (fields := {name: self._field(name) for name in self._asked if name in changed}):
            raise UsageError(
                "`normalize=` scales the floats of the state, the action and other observed vectors, and none is asked "
                "for. Integers are taken for choices: to scale them, apply a step `cast` first."
            )
        rules = {}
        for key, own in pairs.items():
            is_own = np.isin(self._numbers, members[key])
            if not wish.dimensions:
                self._require_like_units(own, fields, is_own)
            own = self._with_ranges(own, fields, is_own)
            scales = self._scales(wish.method, own, fields, is_own, len(pairs)) if wish.method else {}
            # A model compares a state with the next, so both are on one scale.
            rules[key] = Rule(own, {name: scales.get(name.removeprefix(_NEXT), one) for name, one in scales.items()})
        return Normalizer(wish.method, fields, rules)

    def _lots(self, fields: Mapping[str, Field], is_own: Array, most: int) -> Iterator[dict[str, Array]]:
        """The values and the padding of these episodes' samples, or of an even spread of them."""
        samples = self._samples._with_fields([self._asked[name] for name in fields])
        pool = Pool(samples._firsts[is_own], samples._counts[is_own].cumsum(), 1)
        if (count := int(pool.ends[-1])) <= most:
            numbers = np.arange(count)
        else:
            numbers = ((np.arange(most) + np.random.default_rng(0).random(most)) * (count / most)).astype(np.int64)
        for _, gathered in samples._lots(pool.numbers(np.minimum(numbers, count - 1))):
            masks = {name + PAD_SUFFIX: np.asarray(gathered[name + PAD_SUFFIX]) for name in fields}
            yield masks | {name: numbers_of(self._asked[name], gathered) for name in fields}

    def _unscaled(self, pairs: Iterable[Pair], fields: Mapping[str, Field]) -> Normalizer:
        """For the values that `_lots` gives."""
        listed = {name: own._replace(offsets=tuple(self._asked[name].offsets.tolist())) for name, own in fields.items()}
        return Normalizer(None, listed, {EVERY_SOURCE: Rule(tuple(pairs), {})})

    def _require_like_units(self, pairs: tuple[Pair, ...], fields: Mapping[str, Field], is_own: Array) -> None:
        """Groups say that both are positions, and only the values show whether an operation has rescaled one."""
        plain = [pair for pair in pairs if not pair.rotation]
        lots = list(self._lots(fields, is_own, _TRIED_SAMPLES)) if plain else []

        def present(name: str, places: tuple[int, ...]) -> Array:
            row = int(np.abs(self._asked[name].offsets).argmin())
            return np.concatenate([own[name][:, row].reshape(len(own[name]), -1)[:, places] for own in lots])

        for pair in plain:
            action, state = present(pair.action, pair.dimensions), present(pair.state, pair.state_dimensions)
            spread = min(own.std(axis=0, dtype=float).sum() for own in (action, state))
            if 0 < _FAR_APART * spread < np.abs(action - state).mean(axis=0).sum():
                raise UsageError(
                    f"{pair.action} lies far from {pair.state} in the same row, so the two seem to be in different "
                    "units or frames. Bring them to one with a step `set`. To subtract them as they are, give the "
                    "dimensions, as in `relative='0:6'`."
                )

    def _with_ranges(self, pairs: tuple[Pair, ...], fields: Mapping[str, Field], is_own: Array) -> tuple[Pair, ...]:
        """Each rotation comes back in the way that gives more of the robot's own numbers."""
        misses = {(pair, is_unwrapped): 0 for pair in pairs if pair.rotation for is_unwrapped in (False, True)}
        for lot in self._lots(fields, is_own, _TRIED_SAMPLES) if misses else ():
            for pair, is_unwrapped in misses:
                own = _checked_rotations(pair.action, lot, pair.dimensions, pair.rotation)
                _checked_rotations(pair.state, lot, pair.state_dimensions, pair.state_rotation)
                trial = self._unscaled([pair._replace(is_unwrapped=is_unwrapped)], fields)
                back = _rows(trial.invert(trial.apply(lot))[pair.action])[:, pair.dimensions]
                misses[pair, is_unwrapped] += int((np.abs(back - own) > _SAME_NUMBERS).any(axis=1).sum())
        return tuple(
            pair._replace(is_unwrapped=misses[pair, True] < misses[pair, False]) if pair.rotation else pair
            for pair in pairs
        )

    def _scales(
        self, method: str, pairs: tuple[Pair, ...], fields: Mapping[str, Field], is_own: Array, shares: int
    ) -> dict[str, Scale]:
        if not (is_trained := is_own & ~self._is_held_out).any():
            raise UsageError(
                f"The samples of {self._meanings[int(self._numbers[is_own][0])].source} are all held out, and must be "
                "scaled as those of training are. Give `normalize=` the normalizer of those."
            )
        size = sum(math.prod(own.shape) * self._asked[name].offsets.size for name, own in fields.items())
        totals = {name: Numbers(dimensions_of(own.shape), _EXACT_VALUES) for name, own in fields.items()}
        unscaled, largest = self._unscaled(pairs, fields), {pair: np.zeros(len(pair.dimensions)) for pair in pairs}
        for lot in self._lots(fields, is_trained, max(_MOST_VALUES // (size * shares), _LEAST_SAMPLES)):
            for pair in (own for own in pairs if not own.rotation):
                own = np.abs(_rows(lot[pair.action])[:, pair.dimensions].astype(float))
                largest[pair] = np.maximum(largest[pair], own.max(axis=0, where=np.isfinite(own), initial=0))
            relative = unscaled.apply(lot)
            for name, numbers in totals.items():
                numbers.add(relative[name][~lot[name + PAD_SUFFIX]])
        # Where an action just follows the state, what is left of it is rounding, which must not be blown up.
        # So is the difference between a constant in one source's float32 and in another's float64.
        step = np.finfo(np.float32).eps
        noise = {name: step / 4 * np.abs(own.mean) * (name in self._narrow) for name, own in totals.items()}
        for pair in (own for own in pairs if totals[own.action].shape == fields[own.action].shape):
            sizes = np.pi if pair.rotation else largest[pair]
            own_step = step if self._narrow & {pair.action, pair.state} else np.finfo(np.float64).eps
            noise[pair.action][list(pair.dimensions)] = _ROUNDING_STEPS * own_step * sizes
        return {name: _scale(method, own, noise[name]) for name, own in totals.items()}

    @functools.cached_property
    def _is_held_out(self) -> Array:
        spans = self._samples._plan.episodes.spans
        numbers = np.array([span.indices.stop for span in spans]).searchsorted(self._samples._indices, "right")
        return np.asarray(np.array([_splits.is_held_out(span.segment.split) for span in spans])[numbers])

    def checked(self, wish: Wish, given: Normalizer) -> Normalizer:
        for name in (name for name in self._floats() if given._method and name not in given._fields):
            raise UsageError(f"The Normalizer has no scale for {name}. Leave that field out, or make a new one.")
        if not (shared := [name for name in given._fields if name in self._asked]):
            raise UsageError(f"The Normalizer is for {', '.join(given._fields)}. Ask for some of those.")
        for name in shared:
            then, now = given._fields[name], self._field(name)
            is_named_alike = agreed_names(then.dimensions, now.dimensions) and (
                set(then.dimensions) != set(now.dimensions) or then.dimensions == now.dimensions
            )
            for what, fits in (
                ("shape", then.shape == now.shape),
                ("dimensions", is_named_alike or not (then.dimensions and now.dimensions)),
                ("rotations", then.rotations == now.rotations or not (then.rotations and now.rotations)),
            ):
                if not fits:
                    raise UsageError(
                        f"The Normalizer is for {name} with the {what} {list(getattr(then, what))}, and these samples "
                        f"have {list(getattr(now, what))}. Bring them to that with a step, or make a new one."
                    )
        for meaning in self._meanings.values():
            pairs = given._rules[given._source(meaning.source) if wish.per_source else EVERY_SOURCE].pairs
            self._check_pairs([pair for pair in pairs if pair.action in self._asked], meaning, wish, given)
        return given

    def _check_pairs(self, pairs: Sequence[Pair], meaning: Meaning, wish: Wish, given: Normalizer) -> None:
        for pair in pairs:
            offsets = given._fields[pair.state].offsets
            is_now = pair.state in self._asked and 0 in self._asked[pair.state].offsets
            if not is_now or self._field(pair.state).offsets != offsets:
                raise UsageError(
                    f"The Normalizer makes {pair.action} relative to {pair.state}. Ask for that with the offsets that "
                    f"it had, which are {list(offsets) if offsets else 0}."
                )
            for place in pair.dimensions:
                _pairing.require_absolute(Vector.of(pair.action, meaning.legend, None), place)
        if wish.is_relative:
            places = ((Vector.of(own.action, meaning.legend, None), place) for own in pairs for place in own.dimensions)
            had = {(action.name, place) for action, place in places if not action.is_padding([place])}
            if had != {(own.action, place) for own in self._own_pairs(meaning, wish) for place in own.dimensions}:
                raise UsageError("The Normalizer has other relative dimensions than `relative=` says. Leave that out.")


def _turns(groups: _groups.Groups | None) -> tuple[str, ...]:
    return tuple(f"{own.rotation} at {min(own.dimensions)}" for own in groups or () if own.rotation)


def _rows(windows: Array) -> Array:
    return windows.reshape(windows.shape[0] * windows.shape[1], -1)


def _checked_rotations(name: str, lot: Mapping[str, Array], places: tuple[int, ...], form: str | None) -> Array:
    assert form
    values = _rows(lot[name])[:, places]
    try:
        if (is_real := _rotations.is_rotation(values, form)).any():
            _rotations.decoded(values[is_real], form)
    except ValueError as error:
        raise _rotations.wrong_form(name, _groups.DimensionGroup("rotation", places, None, form), error) from None
    return values


def _scale(method: str, numbers: Numbers, noise: Array) -> Scale:
    """A dimension without a finite value stays as it is."""
    with np.errstate(all="ignore"):
        measures = numbers.moments() | dict(zip(("q01", "q99"), numbers.sketch.quantiles((0.01, 0.99))))
        scale = Scale.of(method, measures, noise)
    return Scale(*(np.where(numbers.count > 0, own, 0.0).reshape(numbers.shape) for own in scale))
