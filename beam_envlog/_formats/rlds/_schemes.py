"""What an Example means as an episode: in a dataset of ours, which restores everything, or in anyone's."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_envlog._formats._format import Types
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats.rlds import _mapping
from beam_envlog._formats.rlds._decoding import Example
from beam_envlog._formats.rlds._features import STEPS, Feature
from beam_envlog._formats.rlds._mapping import Mapping, Stored
from beam_envlog._model import _batch, _columns, _tree, _types
from beam_envlog._model._content import Content, infer_content
from beam_envlog._model._episode import ENDINGS
from beam_envlog._model._tree import Tree
from beam_envlog._model._types import Type
from beam_envlog.errors import _MalformedError

# An entry that features.json does not declare, and that TFDS therefore ignores.
FACTS_KEY = "beam_envlog/episode"
FACT_NAMES = ("index", "id", "source", "total_reward", "ending", "padded")  # after the number of steps


class Heading(NamedTuple):
    """What is known of an episode without decoding its steps."""

    num_steps: int
    metadata: Any
    facts: dict[str, Any]


@dataclass(frozen=True)
class OwnScheme:
    types: Types
    mapping: Mapping

    @property
    def rows(self) -> str:
        return self.types.rows

    def heading(self, example: Example) -> Heading:
        try:
            num_steps, *values = json.loads(example.items(FACTS_KEY)[0])
            facts = dict(zip(FACT_NAMES, values, strict=True))
            if num_steps < 1 or facts["ending"] not in ENDINGS:
                raise ValueError
        except (ValueError, TypeError, IndexError):
            raise _MalformedError(f"has a wrong {FACTS_KEY} entry") from None
        metadata = _restore(example, self.types.metadata, self.mapping.metadata, 1, ReadOptions())
        return Heading(num_steps, _batch.metadata_values(metadata, 1)[0], facts)

    def columns(self, example: Example, heading: Heading, options: ReadOptions) -> Tree:
        return _restore(example, self.types.steps, self.mapping.steps, heading.num_steps, options)

    def content(self, example: Example, heading: Heading, options: ReadOptions) -> Content:
        columns, facts = _columns.as_columns(self.columns(example, heading, options)), heading.facts
        return Content(columns, facts["total_reward"], facts["ending"], facts["padded"])


def _restore(example: Example, type_: Type, fields: Sequence[Stored], rows: int, options: ReadOptions) -> Tree:
    columns = {}
    for stored in fields:
        if options.enters(stored.path):
            column = _checked(example.column(stored.feature, stored.leaf.kind != "bytes"), stored.feature, rows)
            nulls = stored.nulls and _checked(example.column(stored.nulls), stored.nulls, rows)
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
    rows = "rlds"

    def heading(self, example: Example) -> Heading:
        metadata: Tree = None
        for feature in self.features:
            if feature.key[0] != STEPS:
                column = _columns.decoded(_columns.as_columns(_checked(example.column(feature), feature, 1)))
                metadata = _tree.replaced(metadata, feature.key, column)
        steps = (feature for feature in self.features if feature.key[0] == STEPS)
        smallest = min(steps, key=lambda feature: example.size_of(feature.name) or float("inf"))
        return Heading(len(example.column(smallest)), _batch.metadata_values(metadata, 1)[0], {})

    def content(self, example: Example, heading: Heading, options: ReadOptions) -> Content:
        if not heading.num_steps:
            raise _MalformedError("holds an episode without steps")
        columns: Tree = {}
        for feature in self.features:
            path = feature.key[1:]
            if feature.key[0] == STEPS and (options.enters(path) or path[0] == "reward"):
                columns = _tree.replaced(columns, path, _checked(example.column(feature), feature, heading.num_steps))
        content = infer_content(_columns.as_columns(columns))
        kept = _tree.map_paths(lambda path, column: column if options.enters(path) else None, content.columns)
        return content._replace(columns=kept)
