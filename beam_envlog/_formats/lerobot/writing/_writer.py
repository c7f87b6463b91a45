"""The LeRobot output format."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from beam_envlog._formats._manifest import json_bytes
from beam_envlog._formats._output import Outputs
from beam_envlog._formats._writer import (
    DATA,
    Earlier,
    JoinsParts,
    KnowsSideFiles,
    Part,
    PartWriter,
    Place,
    RefusesSchemas,
    RevisesParts,
)
from beam_envlog._formats.lerobot import FORMAT, _features, _layouts, _modality, _optional, _scores, _statistics, _texts
from beam_envlog._formats.lerobot._features import TASK_INDEX, Feature
from beam_envlog._formats.lerobot.writing import _groot, _grouping, _info, _joining, _parts, _score_files, _vectors
from beam_envlog._formats.lerobot.writing._arranging import Arrange, Sources, one_rate
from beam_envlog._formats.lerobot.writing._info import Codecs
from beam_envlog._formats.lerobot.writing._pictures import PackPictures
from beam_envlog._formats.lerobot.writing._reviser import LeRobotReviser
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._model import _splits
from beam_envlog._model._groups import Groups
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing._thinning import DropFiller
from beam_envlog.operations._operation import Operation

_FPS_RANGE = (0.001, 1000)  # At a faster rate, frames would be nearer than ten times LeRobot's tolerance.
_MOST_SINGLE_FILES = 500


@dataclass(frozen=True)
class LeRobotWriter(RefusesSchemas, JoinsParts, RevisesParts, KnowsSideFiles):
    fps: float | None = None
    video: str | None = None
    lerobot_version: str = "3.0"
    preset: str | None = None
    groups: _grouping.Said = ()
    repo_id: str | None = None
    sources: Sources = field(default_factory=Sources)
    known_vectors: frozenset[str] = frozenset()  # These were joined before this job.
    earlier_groups: tuple[tuple[str, Groups], ...] | None = None  # The dataset that is appended to has these.
    format = FORMAT
    part_bytes = _parts.VIDEO_FILE_BYTES

    @classmethod
    def create(cls, location: str, fps: float | None = None, **options: Any) -> Self:
        if fps is not None and not _FPS_RANGE[0] <= fps <= _FPS_RANGE[1]:
            raise UsageError(f"`fps=` must be between {_FPS_RANGE[0]} and {_FPS_RANGE[1]:,}, not {fps}.")
        if options.get("preset"):
            options = _for_groot(options)
        elif options.get("groups"):
            raise UsageError("`groups=` does nothing without `preset='groot'`.")
        return cls(fps and float(fps), **options)

    def options(self) -> dict[str, Any]:
        """The preset, its groups and the repo_id are listed only where they are given."""
        options = super().options() | {"groups": dict(self.groups) or None}
        unsaid = [*([] if self.preset else ["preset", "groups"]), *([] if self.repo_id else ["repo_id"])]
        return {key: value for key, value in options.items() if key not in unsaid}

    def for_sources(self, meaning: Legend, earlier: Schema | None) -> Self:
        joined = (_features.key_of([name]) for name, note in meaning.notes if "joined" in _features.details_of(note))
        return replace(
            self,
            sources=Sources.of(meaning, earlier),
            known_vectors=frozenset(joined),
            earlier_groups=tuple(earlier.legend.groups.items()) if earlier else None,
        )

    def arranging(self) -> Sequence[Operation]:
        """These give the rows and features of the dataset, and encode nothing."""
        return DropFiller(), Arrange(self.fps, self.sources, needs_vectors=bool(self.preset))

    def operations(self) -> Sequence[Operation]:
        arranging = self.arranging()
        if self.preset:  # GR00T does not promise to read AV1.
            grouping = [_grouping.StateGroups(self.groups)] if self.groups else []
            return *arranging, _groot.RequireVectors(), *grouping, PackPictures(self.video, usual_codec="h264")
        is_v3 = self.lerobot_version == "3.0"
        return *arranging, PackPictures(self.video, needs_quantiles=is_v3, may_hide_frames=is_v3)

    def _rate(self, schema: Schema) -> float:
        """A dataset without episodes has the given rate, or any."""
        return one_rate(schema.legend.values("fps")) if schema.legend.note(TASK_INDEX).labels else self.fps or 1.0

    def schema_of_all(self, old: Schema | None, new: Schema) -> Schema:
        _scores.scorers(new.legend)
        # The files say who has scored the published episodes.
        old = old and old._replace(legend=old.legend.with_value(_scores.SCORERS, None))
        return _optional.settled(
            old, new._replace(legend=_groot.with_groups_of(old.legend, new.legend)) if old else new
        )

    def check(self, schema: Schema) -> None:
        _features.features_of(schema)
        if schema.legend.values("fps"):
            self._rate(schema)

    def tables(self, schema: Schema) -> tuple[str, ...]:
        has_videos = any(feature.dtype == VIDEO for feature in _features.features_of(schema))
        return (DATA, *["videos"] * has_videos, "meta", _sidecar.TABLE)

    def most_episodes(self, schema: Schema) -> float:
        """A correction has the tables of a whole part written again. In v2.1 that opens a file for each episode."""
        if self.lerobot_version == "2.1":
            return _MOST_SINGLE_FILES
        return _parts.GROUP_EPISODES if "videos" in self.tables(schema) else math.inf

    def reviser(self, folder: str, schema: Schema, parts: Sequence[Part]) -> LeRobotReviser:
        return LeRobotReviser(folder, schema, parts, self.lerobot_version, self._rate(schema))

    def open(self, outputs: Outputs, tables: Sequence[str], schema: Schema, place: Place | None) -> PartWriter:
        assert place
        return _parts.LeRobotPart(outputs, schema, place, self.lerobot_version, self._rate(schema))

    def path(self, key: str, place: Place) -> str:
        return _layouts.own_file(place.serial, "episodes.parquet") if key == _sidecar.TABLE else key

    @staticmethod
    def claims(path: str) -> bool:
        return bool(
            re.fullmatch(
                r"(data|meta/episodes)/[^/]+/[^/]+\.parquet|meta/(info|stats)\.json|meta/(tasks|episodes)\w*\.(jsonl|parquet)",
                path,
            )
        )

    def joined(
        self,
        folder: str,
        schema: Schema,
        parts: Sequence[Part],
        earlier: Earlier | None,
        outputs: Outputs,
        notes: Mapping[str, list[str]],
    ) -> list[Part]:
        if not parts[0].episodes:
            return list(parts)
        parts = _score_files.joined(folder, schema, parts, earlier, self.repo_id, outputs, notes)
        if self.lerobot_version != "3.0":
            return parts
        return _joining.joined(folder, parts, self._rate(schema), earlier is not None, outputs)

    @property
    def known_files(self) -> Mapping[str, bool]:
        return {_layouts.MODALITY: bool(self.preset)}

    def rewritten(
        self, path: str, of_sources: Sequence[bytes], earlier: bytes | None, schema: Schema, manifest: dict[str, Any]
    ) -> bytes | None:
        if earlier is not None and self.earlier_groups == tuple(schema.legend.groups.items()):
            return earlier  # It may have been edited, and the new episodes make none of it untrue.
        stated = [own for own in map(_modality.parsed, [earlier] if earlier else of_sources) if own is not None]
        if not stated and not self.preset:
            return None
        return json_bytes(_groot.modality(schema, stated, bool(self.preset), manifest["warnings"], manifest["remarks"]))

    def describe(
        self, folder: str, schema: Schema, parts: Sequence[Part], manifest: dict[str, Any]
    ) -> dict[str, bytes]:
        features, rate, is_v3 = _features.features_of(schema), self._rate(schema), self.lerobot_version == "3.0"
        codecs = {
            key: sorted({tuple(codec) for part in parts for codec in part.summary[key]}) for key in parts[0].summary
        }
        carried, disputed = _info.carried_keys(manifest["logs"])
        if disputed:
            manifest["warnings"].append(
                f"The sources do not agree on {', '.join(disputed)} in {_layouts.INFO}, so only the manifest has that."
            )
        if parts[0].episodes:
            manifest["warnings"] += [*about_videos(codecs), *_vectors.about_training(features)]
        joins = _vectors.remarks(features, schema.legend)
        manifest["remarks"] += [
            *(text for key, text in joins if key not in self.known_vectors),
            *about_stacks(features),
        ]
        info, totals = _info.describe(schema, parts, codecs, self.lerobot_version, rate), _statistics.Totals()

        def of_each_part(name: str, chosen: Sequence[Part] = parts) -> Iterator[bytes]:
            staged = (part.files[_layouts.own_file(part.place.serial, name)].location for part in chosen)
            return _files.ahead(_files.read, staged)

        # Training scales by these statistics, so they must know nothing of the episodes that are held out.
        trained = _splits.not_held_out({own.place.split for own in parts})
        for content in of_each_part(_parts.TOTALS, [own for own in parts if own.place.split in trained]):
            totals.add_bytes(content, (feature.key for feature in features))
        files = {
            _layouts.INFO: json_bytes(info | carried),
            _layouts.STATISTICS: json_bytes(_groot.statistics(totals.to_json()) if self.preset else totals.to_json()),
            _layouts.CARD: _info.render(schema.legend, info).encode(errors="backslashreplace"),
            **dict(_texts.files(features, schema.legend, is_v3)),
        }
        if is_v3:
            return files
        lines = [line for content in of_each_part(_parts.LINES) for line in content.splitlines(keepends=True)]
        return files | {_layouts.EPISODE_LINES: b"".join(lines[::2]), _layouts.STATISTICS_LINES: b"".join(lines[1::2])}


def _for_groot(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("lerobot_version", "2.1") != "2.1":
        raise UsageError(
            "`preset='groot'` writes LeRobot v2.1, as GR00T reads no later one. Leave `lerobot_version=` out."
        )
    if options.get("video") == "none":
        raise UsageError("GR00T reads cameras only from videos. Leave `video='none'` out.")
    return options | {"lerobot_version": "2.1", "groups": _grouping.checked(options.get("groups", ()))}


def about_stacks(features: Sequence[Feature]) -> Iterator[str]:
    for key in dict.fromkeys(filter(None, (feature.details.get("stacked_with") for feature in features))):
        yield f"LeRobot has no stacks, so {key} has the newest frame, {key}_before_1 the one before, and so on."


def about_videos(codecs: Codecs) -> Iterator[str]:
    for key in (key for key, own in codecs.items() if len({codec for codec, _ in own}) > 1):
        # Frames that the lossy codecs cannot take become lossless H.264, so asking for AV1 might change nothing.
        remedy = "h264" if any(pixel_format == "gbrp" for _, pixel_format in codecs[key]) else "av1"
        yield (
            f"The videos of {key} were copied in several codecs, each in files of its own. LeRobot reads them, but "
            f"does not merge such a dataset. `video='{remedy}'` encodes them alike."
        )
