"""What Examples mean as episodes: in a dataset of ours, which restores everything, or in anyone's."""

import base64
import contextlib
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats import _upgrading
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats.rlds import _mapping
from beam_envlog._formats.rlds._decoding import Example, Examples, check_inflated_size, inflated_bytes
from beam_envlog._formats.rlds._features import STEPS, Feature
from beam_envlog._formats.rlds._mapping import Mapping, Stored
from beam_envlog._model import _block, _columns, _facts, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Tree
from beam_envlog._model._types import Type
from beam_envlog.errors import UsageError, _MalformedError

# An entry that features.json does not declare, and that TFDS therefore ignores.
FACTS_KEY = "beam_envlog/episode"
FACT_NAMES = ("num_steps", "index", "id", "source", "total_reward", "ending", "has_filler", "first_step", "key")
_MOST_ID_BYTES = 4096


def packed_ids(ids: Iterable[str]) -> str:
    """For the manifest. Without it, only reading every record would show which ids a file has."""
    return base64.b64encode(zlib.compress(json.dumps(sorted(set(ids))).encode())).decode()


def unpacked_ids(packed: str, count: int) -> list[str]:
    with contextlib.suppress(ValueError, TypeError, zlib.error):
        content = zlib.decompressobj().decompress(base64.b64decode(packed), count * _MOST_ID_BYTES)
        return list(map(str, json.loads(content)))
    return []


def _joined(examples: Sequence[Example], lengths: Array) -> Example:
    return examples[0] if len(examples) == 1 else Examples(examples, lengths)


@dataclass(frozen=True)
class OwnScheme:
    schema: Schema
    mapping: Mapping
    trusts_keys: bool = True  # Another program may have changed the numbers, and left our entry as it was.

    @property
    def legend(self) -> Legend:
        return self.schema.legend

    def step_features(self) -> list[tuple[_tree.Path, Feature, Stored | None]]:
        return [(stored.path, stored.feature, stored) for stored in self.mapping.steps]

    def facts(self, examples: Sequence[Example]) -> dict[str, Any]:
        """What is known of episodes without decoding their steps."""
        try:
            entries = json.loads(b"[%s]" % b",".join([example.items(FACTS_KEY)[0] for example in examples]))
            facts: dict[str, Any] = {name: list(values) for name, values in zip(FACT_NAMES, zip(*entries, strict=True))}
            if "first_step" not in facts:
                facts["first_step"] = _upgrading.first_steps_of(facts["id"])
            facts["id"] = list(map(_facts.whole_id, facts["id"], facts["first_step"]))
            if "key" not in facts or not self.trusts_keys:
                facts["key"] = _upgrading.keys_of_pieces(facts["id"], facts["source"], facts["first_step"])
            facts = _facts.as_facts(len(examples), {name: facts[name] for name in FACT_NAMES})
            if facts["num_steps"].min() < 1 or not set(facts["ending"]) <= set(_facts.ENDINGS):
                raise ValueError
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            raise _MalformedError(f"has a wrong {FACTS_KEY} entry") from None
        ones = np.ones(len(examples), np.int64)
        metadata = _restore(
            _joined(examples, ones), self.schema.metadata, self.mapping.metadata, len(ones), ReadOptions()
        )
        return facts | {"metadata": _block.metadata_values(metadata, len(ones))}

    def block(self, examples: Sequence[Example], lengths: Array, options: ReadOptions) -> Block:
        columns = _restore(
            _joined(examples, lengths), self.schema.steps, self.mapping.steps, int(lengths.sum()), options
        )
        return Block({"num_steps": lengths}, _columns.as_columns(columns or {}), self.legend)


def _restore(example: Example, type_: Type, fields: Sequence[Stored], rows: int, options: ReadOptions) -> Tree:
    columns = {}
    for stored in fields:
        if options.enters(stored.path):
            column = _checked(example.column(stored.feature, stored.leaf.kind != "bytes"), stored.feature, rows)
            nulls = _checked(example.column(stored.nulls), stored.nulls, rows) if stored.nulls else None
            try:
                columns[stored.path] = _mapping.restore_column(column, nulls, stored)
            except (ValueError, TypeError, KeyError, OverflowError):
                raise _MalformedError(f"holds values for {stored.feature.name} that do not fit its type") from None
    return _types.build_tree(type_, lambda path, _: columns.get(path))


def _checked(column: Any, feature: Feature, rows: int) -> Any:
    if len(column) != rows:
        raise _MalformedError(f"has {len(column)} values for {feature.name} where {rows} are due")
    return column


@dataclass(frozen=True)
class ForeignScheme:
    features: tuple[Feature, ...]
    legend: Legend
    location: str = ""
    final_step: str = "action"
    final_step_is_guessed: bool = False  # The final step was decided from a sample.
    sets_is_last: bool = True

    def step_features(self) -> list[tuple[_tree.Path, Feature, Stored | None]]:
        return [(feature.key[1:], feature, None) for feature in self.features if feature.key[0] == STEPS]

    def facts(self, examples: Sequence[Example]) -> dict[str, Any]:
        steps = [feature for feature in self.features if feature.key[0] == STEPS and feature.kind != "unknown"]
        # The smallest scalar tells the length at the least cost.
        counted = min(steps, key=lambda f: (f.depth > 1 or None in f.shape, examples[0].size_of(f.name) or np.inf))
        lengths = [len(example.column(counted)) for example in examples]
        return {"num_steps": lengths, "metadata": list(map(self._metadata, examples))}

    def _metadata(self, example: Example) -> Any:
        metadata: Tree = None
        for feature in self.features:
            if feature.key[0] != STEPS and feature.kind != "unknown":
                column = _columns.decoded(_columns.as_columns(_checked(example.column(feature), feature, 1)))
                metadata = _tree.replaced(metadata, feature.key, column)
            elif feature.key[0] != STEPS:
                for name in (name for name in example.places if _tree.is_within(name, [feature.name])):
                    if len(items := example.stored_values(name)):
                        key = (*feature.key, *name.removeprefix(feature.name).split("/")[1:])
                        metadata = _tree.replaced(metadata, key, items[None])
        return metadata and _block.metadata_values(metadata, 1)[0]

    def _columns(self, example: Example, rows: int, options: ReadOptions) -> Tree:
        columns: Tree = {}
        wanted = (own for own in self.features if own.key[0] == STEPS and options.enters(own.key[1:]))
        check_inflated_size(sum(rows * inflated_bytes(feature) for feature in wanted))
        for feature in self.features:
            path = feature.key[1:]
            if feature.key[0] == STEPS and (
                options.enters(path) or (path[0] == "action" and feature.kind != "unknown")
            ):
                if feature.kind == "unknown":
                    raise UsageError(
                        f"{self.location}: the feature {feature.name} of type {feature.encoding} cannot be read. "
                        "Name the others with `fields=`."
                    )
                columns = _tree.replaced(columns, path, _checked(example.column(feature), feature, rows))
        return _columns.as_columns(columns)

    def block(self, examples: Sequence[Example], lengths: Array, options: ReadOptions) -> Block:
        columns = self._columns(_joined(examples, lengths), int(lengths.sum()), options)
        has_bytes = any(type(column.flat[0]) is bytes for _, column in _tree.leaves(columns) if column.size)
        if len(examples) > 1 and (has_bytes or not all(_columns.is_regular(c) for _, c in _tree.leaves(columns))):
            return _block.stacked(
                [self.block([example], lengths[[slot]], options) for slot, example in enumerate(examples)]
            )
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        last_rows = bounds[1:] - 1
        has_filler = np.full(len(lengths), self.final_step == "filler")
        if self.final_step_is_guessed and has_filler.all() and not _facts.blank_rows(columns, last_rows).all():
            raise UsageError(
                f"{self.location}: most of its final rows look like filler, and some hold an action or a reward. Say "
                "which they are, with `final_step='action'` or `final_step='filler'`."
            )
        ended = _facts.flag_at(columns, "is_last", last_rows) | (not self.sets_is_last)
        facts = {
            "num_steps": lengths,
            "total_reward": _facts.total_rewards(_facts.row_rewards(columns.get("reward")), bounds, has_filler),
            "ending": _facts.endings_of(_facts.flag_at(columns, "is_terminal", last_rows), ended),
            "has_filler": has_filler,
        }
        return Block(facts, columns, self.legend)
