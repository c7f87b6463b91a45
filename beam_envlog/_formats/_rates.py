"""Each episode's rate, in a dataset of ours whose episodes do not share one. The manifest keeps them."""

import base64
import dataclasses
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats._segment import Segment
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._model._legend import EPISODE_RATES


def described(by_split: Mapping[str, Array]) -> dict[str, Any]:
    """For a manifest's `meaning`, from the rates of each split's episodes in their order. 0 stands for none."""
    if len(np.unique(np.concatenate(list(by_split.values())))) < 2:
        return {}
    packed = (zlib.compress(rates.astype("<f8").tobytes()) for rates in by_split.values())
    return {EPISODE_RATES: {split: base64.b64encode(own).decode() for split, own in zip(by_split, packed)}}


def with_rates(segments: Sequence[Segment], manifest: Mapping[str, Any]) -> Sequence[Segment]:
    if not (stored := manifest.get("meaning", {}).get(EPISODE_RATES)):
        return segments
    counts, done, result = Counter[str](), Counter[str](), []
    for segment in segments:
        counts[segment.split or DEFAULT_SPLIT] += segment.num_episodes
    unpacked = {
        split: zlib.decompressobj().decompress(base64.b64decode(stored[split]), 8 * counts[split]) for split in +counts
    }
    for segment in segments:
        split = segment.split or DEFAULT_SPLIT
        rates = np.frombuffer(unpacked.get(split, b""), "<f8", segment.num_episodes, 8 * done[split])
        result.append(dataclasses.replace(segment, rates=rates))
        done[split] += segment.num_episodes
    return result


def by_rate(block: Block, rates: Array) -> Iterator[Block]:
    """Runs of the block's episodes, each with its own rate. It decodes nothing."""
    for rate, slots in itertools.groupby(range(len(block)), rates.tolist().__getitem__):
        yield block.take(list(slots)).replace(legend=block.legend.with_value("fps", rate or None))
