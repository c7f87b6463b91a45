"""Plants faults in real episodes, and prints the table of docs/scores.md: the least strength found, and false alarms.

    python benchmarks/planted_faults.py FOLDER [SUSPECT ...]

FOLDER has the datasets of `DATASETS`. Each fault is planted at each strength in up to ten episodes, one at a time. A
strength is found if nine in ten of those are named, and so is every greater one. A new fault is a row of `FAULTS`.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from beam_envlog import DataWarning, Episode, open_episodes
from beam_envlog._model._episode import block_of
from beam_envlog.operations._scores._registry import SCORES
from beam_envlog.operations._scores._score import Score, Seen, Table
from beam_envlog.operations._scores._scoring import joined, judged, measured

_MOST_PLANTED, _LEAST_EPISODES = 10, 3


class Dataset(NamedTuple):
    """`hand` has the dimensions of the action that stay still for an unused joint."""

    title: str
    path: str
    fps: float
    hand: slice
    groups: str = ""


DATASETS = (
    Dataset("Unitree G1", "g1_footage", 30, slice(20, 26)),
    Dataset("GR00T's demo", "groot_demo", 20, slice(29, 35)),
    Dataset("Push-T", "zarr/pusht_cchi_v7_lowdim.zarr", 10, slice(0, 1)),
    Dataset("robomimic Lift", "robomimic/lift_low_dim.hdf5", 20, slice(6, 7), "action.move=0:6 delta"),
)
Change = Callable[[np.ndarray], np.ndarray]
Plant = Callable[[Episode, float, Dataset, np.random.Generator], Episode]


def _changed(episode: Episode, change: Change, *roles: str) -> Episode:
    """Without roles, it changes every field."""

    def of(tree: dict, prefix: str) -> dict:
        return {
            key: of(own, f"{prefix}{key}/")
            if isinstance(own, dict)
            else change(np.asarray(own))
            if not roles or episode.roles.get(prefix + key) in roles
            else own
            for key, own in tree.items()
        }

    kept = {name: getattr(episode, name) for name in ("fps", "names", "roles")}
    groups = ",".join(f"{field}.{group}" for field, own in episode.groups.items() for group in own.values())
    return episode.replace(steps=of(dict(episode.steps), ""), **kept, **({"groups": groups} if groups else {}))


def _noisy(share: float, rng: np.random.Generator) -> Change:
    return lambda values: (values + rng.normal(size=values.shape) * share * np.ptp(values, axis=0)).astype(values.dtype)


def _shifted(rows: int) -> Change:
    return lambda values: values[(np.arange(len(values)) + rows).clip(0, len(values) - 1)]


def jitter(episode: Episode, percent: float, dataset: Dataset, rng: np.random.Generator) -> Episode:
    return _changed(episode, _noisy(percent / 100, rng), "action")


def wait(episode: Episode, seconds: float, dataset: Dataset, rng: np.random.Generator) -> Episode:
    """Holds the row a third of the way in. The sensors and the command go on with noise of 0.1% of their range."""
    start, count = episode.num_steps // 3, round(seconds * dataset.fps)
    rows = np.insert(np.arange(episode.num_steps), start, np.full(count, start))
    is_waiting = (rows == start)[:, np.newaxis]
    held = _changed(episode, lambda values: values[rows])
    for group in episode.groups.get("action", {}).values():
        if group.kind == "delta":
            is_zero = is_waiting & np.isin(np.arange(held.steps["action"].shape[1]), group.dimensions)
            held = _changed(held, lambda values, is_zero=is_zero: np.where(is_zero, 0, values), "action")
    return _changed(held, lambda values: np.where(is_waiting, _noisy(0.001, rng)(values), values), "state", "action")


def weak_hand(episode: Episode, percent: float, dataset: Dataset, rng: np.random.Generator) -> Episode:
    def change(values: np.ndarray) -> np.ndarray:
        values = values.copy()
        values[:, dataset.hand] -= (values - values[0])[:, dataset.hand] * percent / 100
        return values

    return _changed(episode, change, "action")


def early_actions(episode: Episode, rows: float, dataset: Dataset, rng: np.random.Generator) -> Episode:
    return _changed(episode, _shifted(int(rows)), "action")


def late_camera(episode: Episode, milliseconds: float, dataset: Dataset, rng: np.random.Generator) -> Episode:
    return _changed(episode, _shifted(-round(milliseconds * dataset.fps / 1000)), "camera")


def copy(episode: Episode, percent: float, dataset: Dataset, rng: np.random.Generator) -> Episode:
    return _changed(episode, _noisy(percent / 100, rng), "state", "action")


def rounded_copy(episode: Episode, decimals: float, dataset: Dataset, rng: np.random.Generator) -> Episode:
    return _changed(episode, lambda values: values.round(int(decimals)), "state", "action")


def trimmed_copy(episode: Episode, percent: float, dataset: Dataset, rng: np.random.Generator) -> Episode:
    cut = round(episode.num_steps * percent / 200)
    return _changed(episode, lambda values: values[cut : len(values) - cut])


def thinned_copy(episode: Episode, stride: float, dataset: Dataset, rng: np.random.Generator) -> Episode:
    return _changed(episode, lambda values: values[np.arange(0, len(values), stride).astype(int)])


class Fault(NamedTuple):
    """The `strengths` go from the hardest to find to the easiest. A fault that `is_added` keeps its original."""

    suspect: str
    title: str
    plant: Plant
    strengths: tuple[float, ...]
    unit: str
    is_added: bool = False


FAULTS = (
    Fault("jitter", "Noise in the actions, of their range", jitter, (0.25, 0.5, 1, 2, 5, 10, 20), "%"),
    Fault("long_idle", "A wait", wait, (1, 2, 3, 4, 5, 10), " s"),
    Fault("unused_joint", "A hand or an axis loses this much motion", weak_hand, (50, 70, 80, 90, 100), "%"),
    Fault("action_lag", "Actions early", early_actions, (1, 2, 3, 5, 10, 20), " rows"),
    Fault("camera_lag", "A camera late", late_camera, (100, 200, 300, 500, 1000), " ms"),
    Fault("near_duplicate", "A copy with noise, of the range", copy, (1, 0.1, 0.02, 0.01, 0.0001), "%", True),
    Fault("near_duplicate", "A copy rounded to so many decimals", rounded_copy, (0, 1, 2, 3, 4), "", True),
    Fault("near_duplicate", "A copy that lost this much at its ends", trimmed_copy, (70, 60, 50, 30, 10), "%", True),
    Fault("near_duplicate", "A copy at a rate this much lower", thinned_copy, (10, 5, 3, 2, 1.5), "x", True),
)


def _read(folder: Path, dataset: Dataset, with_cameras: bool) -> list[Episode]:
    episodes = open_episodes(folder / dataset.path)
    roles = episodes[0].roles
    if with_cameras and "camera" in roles.values():
        episodes = episodes.apply(resize="120x160")
    else:
        episodes = open_episodes(folder / dataset.path, fields=[name for name in roles if roles[name] != "camera"])
    episodes = episodes.apply(source_groups=dataset.groups) if dataset.groups else episodes
    return [episode.replace(fps=dataset.fps) for episode in episodes.apply(drop_filler=True)]


def _measured(score: Score, episode: Episode) -> Table:
    return measured([score], Seen(block_of(episode)))


def _is_found(
    fault: Fault, strength: float, score: Score, dataset: Dataset, episodes: list[Episode], clean: list[Table]
) -> bool:
    rng, found = np.random.default_rng(0), []
    for place in range(0, len(episodes), -(-len(episodes) // _MOST_PLANTED)):
        planted = fault.plant(episodes[place], strength, dataset, rng).replace(id="planted", index=len(episodes))
        others = clean if fault.is_added or len(clean) < _LEAST_EPISODES else clean[:place] + clean[place + 1 :]
        verdict = judged([score], joined([*others, _measured(score, planted)]))[score.name]
        found.append(len(others) in verdict.suspects)
    return bool(np.mean(found) >= 0.9)


def _column(dataset: Dataset, episodes: list[Episode], faults: list[tuple[Fault, Score]]) -> Iterator[str]:
    alarms: set[int] = set()
    for fault, score in faults:
        if any(set(choice).isdisjoint(episodes[0].roles.values()) for choice in score.choices):
            yield "no camera"
            continue
        clean, least = [_measured(score, episode) for episode in episodes], "not found"
        alarms.update(judged([score], joined(clean))[score.name].suspects)
        for strength in reversed(fault.strengths):
            if not _is_found(fault, strength, score, dataset, episodes, clean):
                break
            least = f"{strength:g}{fault.unit}"
        yield least
    yield f"{len(alarms)} of {len(episodes)}"


def main(folder: str, *suspects: str) -> None:
    warnings.simplefilter("ignore", DataWarning)
    scores = {score.suspect.name: score for score in SCORES.values() if score.suspect}
    faults = [
        (own, scores[own.suspect]) for own in FAULTS if own.suspect in scores and own.suspect in (suspects or scores)
    ]
    with_cameras = any(fault.plant is late_camera for fault, _ in faults)
    columns = [list(_column(own, _read(Path(folder), own, with_cameras), faults)) for own in DATASETS]
    titles = [f"{fault.title} (`{fault.suspect}`)" for fault, _ in faults] + ["False alarms on the clean episodes"]
    print(f"| Fault | {' | '.join(own.title for own in DATASETS)} |\n|{'---|' * (1 + len(DATASETS))}")
    for cells in zip(titles, *columns):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
