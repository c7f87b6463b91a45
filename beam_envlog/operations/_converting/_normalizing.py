"""Scales fields by saved statistics."""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _groups, _images, _roles, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import Note, agreed_names, is_reordering
from beam_envlog._model._picture_layout import Layout, layout_of
from beam_envlog._model._tree import Path
from beam_envlog._normalizing._scale import METHODS, Scale
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog._system._flags import NAMES, SWITCH, Flag, choice, path
from beam_envlog.errors import UsageError
from beam_envlog.operations import _counting
from beam_envlog.operations._common import Names, changed_columns, map_numbers, optional_names, rebuilt
from beam_envlog.operations._operation import (
    Edit,
    Operation,
    Survey,
    Uses,
    stored_value,
)
from beam_envlog.operations._registry import CONVERTING, OperationFlag, register

_DEFAULT_FIELDS = ("observation", "action")
_FAR_OUTSIDE = 5
_REMEDY = "Compute them on data like this."


def load_statistics(path: PathLike) -> dict[str, Any]:
    """Reads what `stats --json` printed, in any encoding that a shell or an editor saves JSON in."""
    location = _files.locate(path)
    remedy = "Make it with: beam-envlog stats SOURCE --json > FILE"
    try:
        statistics = json.loads(_files.read(location))
    except (OSError, ValueError) as error:
        raise UsageError(f"{_files.shown(location)}: cannot read statistics ({error}). {remedy}") from None
    fields = statistics.get("fields") if isinstance(statistics, dict) else None
    if not isinstance(fields, dict) or not all(isinstance(field, dict) for field in fields.values()):
        raise UsageError(f"{_files.shown(location)}: this JSON holds no statistics of fields. {remedy}")
    return dict(statistics)


@register(
    OperationFlag(
        Flag(
            "--normalize",
            path("STATS.json"),
            "Scale by what stats --json printed.",
            "statistics",
        ),
        (CONVERTING, 40),
        [
            Flag("--normalize-fields", NAMES, "By default the floats in observation and action.", "fields"),
            Flag("--normalize-method", choice(*METHODS), "By mean and deviation (default), or q01 and q99.", "method"),
            Flag("--clip", SWITCH, "Hold quantile-scaled values to [-1, 1]."),
        ],
    )
)
class Normalize(Edit):
    """Scales each dimension to mean 0 and deviation 1, or with "quantile" so that q01 is -1 and q99 is 1.

    `statistics` is what `ComputeStatistics` gives, or a JSON file of that. The fields are by default the observation,
    the state and the action, and the next observation on the observation's scale. Named dimensions are matched by name.
    Integers are scaled only if named themselves, as they are mostly pixels or choices. A constant dimension becomes 0.
    Where q01 equals q99 the extremes are used, and `clip` holds quantile-scaled values to [-1, 1].

        Normalize(statistics, method="quantile", clip=True)
    """

    def __init__(
        self,
        statistics: Mapping[str, Any] | PathLike,
        fields: Names | None = None,
        method: str = "standard",
        clip: bool = False,
    ) -> None:
        whole = statistics if isinstance(statistics, Mapping) else load_statistics(statistics)
        self.statistics: Mapping[str, Any] = whole["fields"]
        self.fields, self.method, self.clip = optional_names(fields), method, clip
        if self.method not in METHODS:
            raise UsageError(f"The method is one of {', '.join(METHODS)}, not {self.method!r}.")
        if self.clip and self.method != "quantile":
            raise UsageError("`clip=True` holds quantile-scaled values to [-1, 1]. Add `Normalize.method='quantile'`.")

    @property
    def description(self) -> str:
        return f"normalize {','.join(self.fields or _DEFAULT_FIELDS)} ({self.method}{', clipped' if self.clip else ''})"

    @property
    def uses(self) -> Uses:
        return Uses(self.fields or ())

    def _arguments(self) -> dict[str, Any]:
        statistics = plain(self.statistics, strict=True)
        digest = hashlib.sha256(json.dumps(statistics, sort_keys=True).encode()).hexdigest()
        return super()._arguments() | {"statistics": {"sha256": digest, "value": statistics}}

    @classmethod
    def from_json(cls, arguments: Mapping[str, Any]) -> Operation:
        if arguments.get("statistics") is None:
            raise UsageError("`Normalize` got its statistics while it ran, and the manifest does not have them.")
        return cls(**{**arguments, "statistics": {"fields": stored_value(cls, arguments, "statistics")}})

    def edit(self, block: Block) -> Block:
        names, unlabelled = _tree.column_names(block.columns), {}
        is_filler = _rows.marks(block.filler_rows, block.num_rows)
        pictures = _roles.pictures(block.legend, block.columns)

        def change(path: Path, column: Array) -> Array:
            name = names[path]
            # A column of stand-ins looks encoded, but may be for raw floats, which are scaled.
            like = np.asarray(_images.first_value(column)) if _columns.is_encoded(column) else column
            if name not in (self.fields or ()) and (like.dtype.kind in "biu" or _columns.is_encoded(like)):
                return column
            note = block.legend.note(name)
            unlabelled[name] = note._replace(
                labels=(), groups=note.groups and tuple(own.shifted() for own in note.groups)
            )
            # The next observation must be on the scale of the observation, as a model compares the two.
            is_twin, twin = not self.fields and name.startswith("next_"), name.removeprefix("next_")
            described = twin if is_twin and twin in self.statistics else name
            self._require_same_rotations(described, block.legend.note(name))
            order = self._order(described, block.legend.note(name).dimensions)
            scale = functools.partial(self._scale, described, order, path in pictures)
            scaled = map_numbers(scale, _columns.decoded(column))
            if self.method == "quantile" and scaled.dtype != object:
                real = scaled[~is_filler] if block.legend.goes_with_action(path) else scaled
                _counting.count(
                    int(np.count_nonzero(np.abs(real) > _FAR_OUTSIDE)),
                    f"Values of {name} that quantile scaling puts beyond ±{_FAR_OUTSIDE}",
                    "`clip=True` holds them to [-1, 1].",
                )
            return scaled

        chosen = self.fields or (*_DEFAULT_FIELDS, *_roles.fields(_roles.of(block), _roles.STATE, _roles.ACTION))
        columns = changed_columns(block, self.fields or (*chosen, *(f"next_{name}" for name in chosen)), change)
        deltas = [
            name for name in unlabelled if any(own.kind == _groups.DELTA for own in block.legend.groups.get(name, ()))
        ]
        legend = block.legend.with_notes(unlabelled).replace(
            difference_fields=(*block.legend.difference_fields, *deltas)
        )
        return rebuilt(block, _rows.blank_filler(block, columns), legend)

    def _require_same_rotations(self, name: str, note: Note) -> None:
        """Where they are named alike, the dimensions are matched by name."""
        described = self.statistics.get(name, {})
        sides = (described.get("groups", ()), note.shown().get("groups", ()))
        then, now = (
            sorted(text.split()[-1] for text in map(str, side) if text.split()[-1] in _groups.FORMS) for side in sides
        )
        if (
            then
            and now
            and then != now
            and not is_reordering(tuple(described.get("dimensions", ())) or None, note.dimensions)
        ):
            raise UsageError(
                f"The statistics of {name} are of {', '.join(then)}, and the data has {', '.join(now)}. {_REMEDY}"
            )

    def _order(self, name: str, dimensions: tuple[str, ...] | None) -> list[int] | None:
        """Where the statistics have each dimension of the data, if they name them in another order."""
        stated = self.statistics.get(name, {}).get("dimensions")
        known = tuple(map(str, stated)) if isinstance(stated, list | tuple) else ()
        if not known or not dimensions or known == dimensions:
            return None
        if is_reordering(known, dimensions):
            return [known.index(dimension) for dimension in dimensions]
        if agreed_names(known, dimensions):
            return None
        raise UsageError(
            f"The statistics of {name} are of the dimensions {', '.join(known)}, and the data has "
            f"{', '.join(dimensions)}. {_REMEDY} If the positions mean the same, say so with `SetNames`."
        )

    def _scale(self, name: str, order: list[int] | None, is_picture: bool, values: Array) -> Array:
        if values.dtype.kind != "f" and name not in (self.fields or ()):
            return values
        centre, spread = self._centre_and_spread(name, values.shape[1:], is_picture)
        if order and centre.shape[-1:] == (len(order),):
            centre, spread = centre[..., order], spread[..., order]
        unknown = np.isnan(centre) | np.isnan(spread)
        if unknown.any() and (unknown & np.isfinite(values)).any():
            raise UsageError(f"The statistics of {name} are null where the data has numbers. {_REMEDY}")
        scaled = Scale(centre, spread).applied(values)
        scaled = np.clip(scaled, -1, 1) if self.clip else scaled
        return np.asarray(scaled, np.float64 if values.dtype == np.float64 else np.float32)

    def _centre_and_spread(self, name: str, shape: tuple[int, ...], is_picture: bool) -> tuple[Array, Array]:
        try:
            known = self.statistics[name]
            first, second = Scale.of(self.method, known)
            layout = _by_inner_channels(known.get("type"), first.shape, shape, is_picture)
            if not (layout or _describes(known.get("type"), first.shape, shape)):
                held = known.get("type", f"shape {list(first.shape)}")
                raise UsageError(f"The statistics of {name} are of {held}, and it has shape {list(shape)}. {_REMEDY}")
            return (layout.by_channel(first), layout.by_channel(second)) if layout else (first, second)
        except UsageError:
            raise
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"The statistics have nothing for {name} of shape {shape}. {_REMEDY}") from None


class NormalizeLater(Survey, Edit):
    """Its one finding is the statistics, which another branch of the pipeline computes."""

    def __init__(self, normalize: Normalize) -> None:
        self._normalize = normalize

    @property
    def description(self) -> str:
        return self._normalize.description

    @property
    def uses(self) -> Uses:
        return self._normalize.uses

    def fitted(self, findings: Iterable[Mapping[str, Any]]) -> Operation:
        (statistics,) = findings
        return self._normalize.replace(statistics=statistics["fields"])

    def as_json(self) -> dict[str, Any]:
        return self._normalize.as_json() | {"statistics": None}

    def edit(self, block: Block) -> Block:
        return block


def _sizes(label: str | None) -> list[str]:
    return label.partition("[")[2].rstrip("]").split(", ") if label and "[" in label else []


def _by_inner_channels(
    label: str | None, summary: tuple[int, ...], shape: tuple[int, ...], is_picture: bool
) -> Layout | None:
    """The layout of values of `shape`, if the statistics are by channel and the channels are not their last axis."""
    layout = layout_of(shape) if len(shape) > 2 else None
    if not layout or layout.has_channels_last or summary != (layout.channels,):
        return None
    fits = label is None or len(_sizes(label)) == len(shape)
    return layout if fits and (is_picture or summary != shape[-1:]) else None


def _describes(label: str | None, summary: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether statistics of this type and shape fit values of `shape`. A large tensor is summarised by channel."""
    if summary not in (shape, (), shape[-1:]):
        return False
    sizes = _sizes(label)
    if label is None or (len(shape) == 3 and summary == shape[-1:] and len(sizes) == 3):  # An image may be resized.
        return True
    return len(sizes) == len(shape) and all(size in ("?", str(actual)) for size, actual in zip(sizes, shape))
