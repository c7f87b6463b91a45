"""A thin transform for each operation. The functions in `beam_envlog.operations` document the arguments."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import apache_beam as beam

from beam_envlog import operations
from beam_envlog._lists._id_files import read_list
from beam_envlog._lists._label_files import read_labels
from beam_envlog._model._episode import Episode
from beam_envlog._model._tree import as_names
from beam_envlog._system._files import PathLike
from beam_envlog.operations._common import Names, optional_names
from beam_envlog.operations._converting import _fields, _normalizing, _pictures, _rewards, _windows
from beam_envlog.operations._editing import _cutting, _describing, _filling, _mapping, _resampling, _setting, _thinning
from beam_envlog.operations._picking import _filtering, _labelling, _ranking
from beam_envlog.operations._picking._filtering import Condition
from beam_envlog.transforms._operation import Applying


class SetFps(Applying):
    """Says how many steps a second the episodes have. It drops and adds no row.

    episodes | SetFps(30)
    """

    def __init__(self, fps: float) -> None:
        super().__init__(_describing.SetFps(fps))


class SetNames(Applying):
    """Names the dimensions of a vector. Straight after `ReadEpisodes`, they are in the order that is stored.

    episodes | SetNames("reward", ["progress"])
    """

    def __init__(self, field: str, dimensions: Iterable[str]) -> None:
        super().__init__(_describing.SetNames(field, as_names(dimensions)))


class SetRobotType(Applying):
    """Says which kind of robot recorded the episodes.

    episodes | SetRobotType("so101_follower")
    """

    def __init__(self, robot_type: str) -> None:
        super().__init__(_describing.SetRobotType(robot_type))


class FilterEpisodes(Applying):
    """Keeps the episodes for which an expression or a function is true.

    Steps are decoded only if the condition looks at them, at `total_reward` or at `ending`.

        episodes | FilterEpisodes("total_reward > 0")
    """

    def __init__(self, condition: Condition) -> None:
        super().__init__(_filtering.FilterEpisodes(condition))


class SampleEpisodes(Applying):
    """Keeps a stable, seeded fraction of the episodes. See `operations.in_sample`.

    episodes | SampleEpisodes(0.1)
    """

    def __init__(self, fraction: float, seed: int = 0) -> None:
        super().__init__(_filtering.SampleEpisodes(fraction, seed))


class FilterByIds(Applying):
    """Keeps the episodes with these ids, or with `exclude` the others. A path is that of a file of ids.

    episodes | FilterByIds(["run/3", "run/8"], exclude=True)
    """

    def __init__(self, ids: Iterable[str] | PathLike, exclude: bool = False) -> None:
        listed, entries = read_list(ids) if isinstance(ids, str | os.PathLike) else (frozenset(ids), frozenset())
        super().__init__(_filtering.FilterByIds(listed, exclude, entries))


class LabelEpisodes(Applying):
    """Sets metadata and tasks from a CSV with the column `episode_id`. See `operations.label_episode`.

    episodes | LabelEpisodes("examples/merge/labels.csv")
    """

    def __init__(self, labels: PathLike) -> None:
        super().__init__(_labelling.LabelEpisodes(read_labels(labels)))


class DedupeEpisodes(Applying):
    """Of episodes whose steps are equal, keeps the one with the lowest index. It reads its input twice.

    episodes | DedupeEpisodes()
    """

    def __init__(self) -> None:
        super().__init__(_ranking.DedupeEpisodes())


class TopEpisodes(Applying):
    """Keeps the best `amount`, such as 50 or "10%", by an expression or a function, in each group of `per`.

    A share rounds up, and ties go to the lower index. It reads its input twice.

        episodes | TopEpisodes("10%", by="total_reward")
    """

    def __init__(self, amount: int | str, by: Condition = "total_reward", per: Condition | None = None) -> None:
        super().__init__(_ranking.TopEpisodes(amount, by, per))


class CutEpisodes(Applying):
    """Cuts episodes after each row where a condition holds. See `operations.cut_episode`.

    episodes | CutEpisodes("reward > 0")
    """

    def __init__(self, condition: Condition, first_only: bool = False) -> None:
        super().__init__(_cutting.CutEpisodes(condition, first_only))


class TerminateEpisodes(Applying):
    """Terminates episodes after the first row where a condition holds. See `operations.terminate_episode`.

    episodes | TerminateEpisodes("reward > 0")
    """

    def __init__(self, condition: Condition) -> None:
        super().__init__(_cutting.TerminateEpisodes(condition))


class SetField(Applying):
    """Sets a field or metadata to the value of an expression. See `operations.set_field`.

    episodes | SetField("reward", "clip(reward, -1, 1)")
    """

    def __init__(self, name: str, expression: str) -> None:
        super().__init__(_setting.SetField(name, expression))


class FillField(Applying):
    """Gives zeros, shaped as in the sources that have the field, to those that lack it. See `operations.fill_field`.

    episodes | FillField("reward")
    """

    def __init__(self, field: str) -> None:
        super().__init__(_filling.FillField(field))


class TrimEpisodes(Applying):
    """Keeps the rows from the first where a condition holds to the last. See `operations.trim_episode`.

    episodes | TrimEpisodes("norm(diff(action)) > 0.001", margin=5)
    """

    def __init__(self, condition: Condition, margin: int = 0) -> None:
        super().__init__(_thinning.TrimEpisodes(condition, margin))


class KeepSteps(Applying):
    """Keeps the rows where a condition holds. See `operations.keep_steps`.

    episodes | KeepSteps("norm(action) > 0.001")
    """

    def __init__(self, condition: Condition, sum_fields: Names = ()) -> None:
        super().__init__(_thinning.KeepSteps(condition, as_names(sum_fields)))


class KeepEvery(Applying):
    """Keeps rows 0, n, 2n and so on. See `operations.keep_every`.

    episodes | KeepEvery(2, sum_fields="action")
    """

    def __init__(self, n: int, sum_fields: Names = ()) -> None:
        super().__init__(_thinning.KeepEvery(n, as_names(sum_fields)))


class Resample(Applying):
    """Brings episodes to a lower rate. See `operations.resample`.

    episodes | SetFps(50) | Resample(15)
    """

    def __init__(self, rate: float, sum_fields: Names = ()) -> None:
        super().__init__(_resampling.Resample(float(rate), as_names(sum_fields)))


class MapEpisodes(Applying):
    """Applies a function that gives an episode, several, or None. Unlike beam.Map, it lets a writer resume.

    episodes | MapEpisodes(lambda episode: episode.slice(0, 100))

    `depends` names the files that the function reads, so that resuming and appending see if they change.
    """

    def __init__(self, function: Callable[[Episode], Any], *, depends: PathLike | Iterable[PathLike] = ()) -> None:
        paths = [depends] if isinstance(depends, str | os.PathLike) else depends
        super().__init__(_mapping.MapEpisodes(function, tuple(os.fspath(path) for path in paths)))


class DropFiller(Applying):
    """Removes the filler row. See `operations.drop_filler`.

    episodes | DropFiller()
    """

    def __init__(self) -> None:
        super().__init__(_thinning.DropFiller())


class SelectFields(Applying):
    """Keeps these fields and the flags. See `operations.select_fields`.

    episodes | SelectFields(["observation/state", "action"])
    """

    def __init__(self, fields: Names) -> None:
        super().__init__(_fields.SelectFields(as_names(fields)))


class DropFields(Applying):
    """Removes these fields. See `operations.drop_fields`.

    episodes | DropFields(["discount"])
    """

    def __init__(self, fields: Names) -> None:
        super().__init__(_fields.DropFields(as_names(fields)))


class RenameFields(Applying):
    """Renames fields, given `{old: new}`. See `operations.rename_fields`.

    episodes | RenameFields({"observation/state": "proprio"})
    """

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__(_fields.RenameFields(dict(names)))


class CastFields(Applying):
    """Casts fields, given `{name: dtype}`. See `operations.cast_fields`.

    episodes | CastFields({"reward": "float32"})
    """

    def __init__(self, dtypes: Mapping[str, Any]) -> None:
        super().__init__(_fields.CastFields(_fields.checked_dtypes(dtypes)))


class FlattenField(Applying):
    """Joins a group of fields into one vector. See `operations.flatten_field`.

    episodes | FlattenField("observation")
    """

    def __init__(self, field: str = "observation") -> None:
        super().__init__(_fields.FlattenField(field))


class ToTransitions(Applying):
    """Makes n-step transitions, and drops episodes that have none. See `operations.to_transitions`.

    episodes | ToTransitions(n=3, gamma=0.99)
    """

    def __init__(self, n: int = 1, gamma: float = 1.0) -> None:
        super().__init__(_rewards.ToTransitions(n, gamma))


class ToRLlib(Applying):
    """Makes the transitions that RLlib's offline API reads. See `operations.to_rllib`.

    episodes | ToRLlib()
    """

    def __init__(self) -> None:
        super().__init__(_rewards.ToRLlib())


class ToWindows(Applying):
    """Makes windows of fixed length, and drops episodes too short for one. See `operations.to_windows`.

    episodes | ToWindows(8, pad=True)
    """

    def __init__(self, length: int, stride: int | None = None, pad: bool = False) -> None:
        super().__init__(_windows.ToWindows(length, stride, pad))


class StackFrames(Applying):
    """Stacks each value with those before it. See `operations.stack_frames`.

    episodes | StackFrames(4)
    """

    def __init__(self, count: int, fields: Names = "observation", axis: int = 0) -> None:
        super().__init__(_windows.StackFrames(count, as_names(fields), axis))


class AddReturnsToGo(Applying):
    """Adds the field `return_to_go`. See `operations.add_returns_to_go`.

    episodes | AddReturnsToGo(gamma=0.99)
    """

    def __init__(self, gamma: float = 1.0) -> None:
        super().__init__(_rewards.AddReturnsToGo(gamma))


class Normalize(Applying):
    """Scales fields by statistics: a dict, a JSON file, or what `ComputeStatistics` gives in the same pipeline.

    See `operations.normalize`.

        episodes | Normalize(statistics, method="quantile")
    """

    def __init__(
        self, statistics: Any, fields: Names | None = None, method: str = "standard", clip: bool = False
    ) -> None:
        side = getattr(statistics, "pvalue", statistics)  # beam.pvalue.AsSingleton wraps its collection in this way.
        if isinstance(side, beam.pvalue.PCollection):
            known = None
        else:
            is_path = isinstance(statistics, str | os.PathLike)
            side, known = None, (_normalizing.load_statistics(statistics) if is_path else statistics)["fields"]
        super().__init__(_normalizing.Normalize(known, optional_names(fields), method, clip), side)


class ResizeImages(Applying):
    """Resizes images. See `operations.resize_images`.

    episodes | ResizeImages(224, 224)
    """

    def __init__(self, height: int, width: int, fields: Names | None = None, method: str | None = None) -> None:
        super().__init__(_pictures.ResizeImages(height, width, optional_names(fields), method))


class EncodeImages(Applying):
    """Has writers store images as PNG or JPEG. See `operations.encode_images`.

    episodes | EncodeImages("jpeg", quality=90)
    """

    def __init__(self, encoding: str = "png", fields: Names | None = None, quality: int = 95) -> None:
        super().__init__(_pictures.EncodeImages(encoding, optional_names(fields), quality))


class ToSteps(beam.PTransform):
    """Turns episodes into one dict for each operation. See `operations.to_steps`.

    episodes | ToSteps()
    """

    def expand(self, episodes: Any) -> Any:
        return episodes | beam.FlatMap(operations.to_steps).with_output_types(beam.typehints.Any)
