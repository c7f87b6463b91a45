"""Runs lerobot-train on a mixture, through LeRobot's hook for readers."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from lerobot.datasets import feature_utils, storage, utils, video_utils
from lerobot.datasets.dataset_reader import BaseDatasetReader
from lerobot.datasets.sampler import EpisodeAwareSampler

from beam_envlog._model._block import spans
from beam_envlog._model._columns import Array
from beam_envlog._training._order import Order, Pool
from beam_envlog._training.lerobot._mixture import STORAGE_FORMAT, Mixture
from beam_envlog.errors import UsageError

Weighted = Sequence[tuple[Array, float]]  # Each has the numbers of a source's episodes, and its weight.
_served: dict[Path, Mixture] = {}  # Each is under the folder that has its `meta`.


class Reader(BaseDatasetReader):
    """Gives the items that LeRobot's own reader would. A spawned worker gets it pickled, and shares its scratch
    files.
    """

    def __init__(
        self,
        meta: Any,
        root: str | Path,
        episodes: list[int] | None,
        delta_timestamps: Mapping[str, list[float]] | None,
        image_transforms: Callable[[Any], Any] | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str,
        **unused: Any,
    ) -> None:
        mixture, self._meta, self._return_uint8, self._depth_unit = (
            _served[Path(root)],
            meta,
            return_uint8,
            depth_output_unit,
        )
        feature_utils.check_delta_timestamps(delta_timestamps or {}, meta.fps, tolerance_s)
        self._rows = mixture.rows(feature_utils.get_delta_indices(delta_timestamps or {}, meta.fps))
        self.set_image_transforms(image_transforms)
        self.episodes = utils.resolve_episode_indices(episodes, meta.total_episodes)
        self._indices: range | Array = range(len(mixture))
        if self.episodes is not None:
            chosen = np.unique(np.array(self.episodes, np.int64))
            self._indices = spans(mixture.firsts[chosen], mixture.lengths[chosen])
        self._tasks = [str(task) for task in meta.tasks.index]

    @property
    def num_frames(self) -> int:
        return len(self._indices)

    @property
    def num_episodes(self) -> int:
        return int(self._meta.total_episodes) if self.episodes is None else len(self.episodes)

    @property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        return None if self.episodes is None else {int(index): place for place, index in enumerate(self._indices)}

    def get_item(self, idx: int) -> dict[str, Any]:
        return self.get_items([idx])[0]

    def get_items(self, indices: list[int]) -> list[dict[str, Any]]:
        meta, rows = self._meta, self._rows([int(self._indices[place]) for place in indices])
        items = [{key: self._tensor(key, value) for key, value in row.items()} for row in rows]
        cameras, depths, units = meta.camera_keys, meta.depth_keys, video_utils.image_depth_units(meta)
        for item in items:
            video_utils.apply_rgb_transforms(item, self._image_transforms, cameras, depths)
            video_utils.convert_image_depth_units(item, units, self._depth_unit)
            item["task"] = self._tasks[int(item["task_index"])]
        return items

    def _tensor(self, key: str, value: Any) -> Any:
        """LeRobot's numbers go through Python's own types, so they are float32, int64 or bool."""
        if not isinstance(value, np.ndarray | np.generic):
            return value
        kind = self._meta.features.get(key, {}).get("dtype")
        if kind == "video":
            frames = torch.from_numpy(np.ascontiguousarray(value))
            frames = frames[0] if frames.ndim == 4 and len(frames) == 1 else frames  # So does LeRobot.
            return frames if self._return_uint8 else frames.float() / 255
        if kind == "image":
            pixels = torch.from_numpy(value.astype(np.float32, order="C"))
            return pixels / 255 if value.dtype == np.uint8 else pixels
        return torch.from_numpy(np.array(value, {"f": np.float32, "b": bool}.get(value.dtype.kind, np.int64)))


DATASET_READER = Reader


def localize_root(repo_id: str | None, root: str | Path, *arguments: Any, **options: Any) -> NoReturn:
    """LeRobot asks every reader whether a remote folder is one of its own."""
    raise FileNotFoundError(f"{root} is not served by beam-envlog train.")


class WeightedSampler(EpisodeAwareSampler):
    """Each source has its share of every epoch, and goes through all of its own rows before it repeats one."""

    def __init__(self, weighted: Weighted, starts: Sequence[int], stops: Sequence[int], **options: Any) -> None:
        super().__init__(starts, stops, **options)
        firsts = np.asarray(starts, np.int64) + options.get("drop_n_first_frames", 0)
        counts = np.asarray(stops, np.int64) - options.get("drop_n_last_frames", 0) - firsts
        is_used = counts > 0
        if (chosen := options.get("episode_indices_to_use")) is not None:
            is_used &= np.isin(np.arange(len(counts)), chosen)
        pools = []
        for episodes, weight in weighted:
            if not len(own := episodes[is_used[episodes]]):
                raise UsageError(
                    f"lerobot-train has left out all of the source with the weight {weight:g}, which has the episodes "
                    f"{episodes[0]} to {episodes[-1]}. Give it the weight 0, or keep some of them."
                )
            pools.append(Pool(firsts[own], counts[own].cumsum(), weight))
        self._order = Order(len(self), len(self), (0, 1), self.seed % 2**64, None, pools)
        self._places = options.get("absolute_to_relative_idx")

    def __iter__(self) -> Iterator[int]:
        state = self.state_dict()
        self.load_state_dict({"epoch": state["epoch"] + 1, "start_index": 0})
        indices = map(int, self._order.samples(state["epoch"], state["epoch"] + 1)[state["start_index"] :])
        return indices if self._places is None else map(self._places.__getitem__, indices)


def _sampler(weighted: Weighted, *bounds: Sequence[int], **options: Any) -> Any:
    """Only training shuffles. Held-out episodes are each gone through once."""
    return (
        WeightedSampler(weighted, *bounds, **options)
        if options.get("shuffle")
        else EpisodeAwareSampler(*bounds, **options)
    )


def serve(mixture: Mixture, folder: Path, measures_all_frames: bool) -> None:
    """Afterwards this process can open the folder as a LeRobotDataset."""
    for path, content in mixture.meta(measures_all_frames).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    _served[folder] = mixture
    storage.register_dataset_reader(STORAGE_FORMAT, __name__)


def train(trainer: Any, arguments: Sequence[str], weighted: Weighted) -> None:
    """`trainer` is the module of lerobot-train. It has no hook for its sampler, so that is replaced."""
    if weighted:
        trainer.EpisodeAwareSampler = functools.partial(_sampler, weighted)
    sys.argv[1:] = arguments
    trainer.main()
