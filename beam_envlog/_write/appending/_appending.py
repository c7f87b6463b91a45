"""Checks that a dataset can be appended to, and in the same way as it was made."""

from collections.abc import Mapping, Sequence
from typing import Any

from beam_envlog._formats import _edits, _upgrading
from beam_envlog._model._legend import is_reordering
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo
from beam_envlog._write import _recipes
from beam_envlog._write._job import Job
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Operation, needs_a_pass
from beam_envlog.operations._picking._scored import MeasureScores


def check_recipe(operations: Sequence[Operation], plan: Plan | None) -> None:
    for operation in operations:
        if isinstance(operation, MeasureScores):
            raise UsageError(
                f"{operation.title}: a score compares all episodes, and changes as more arrive, so it cannot go with "
                "`append=True`. Append without it and apply it to the result, or write the scores with stats --scores "
                "and give that file to `LabelEpisodes`."
            )
        if needs_a_pass(operation):
            raise UsageError(
                f"`{type(operation).__name__}` compares all episodes, so it cannot go with `append=True`. Append "
                "without it, and apply it to the result."
            )
    if plan and (plan.selection["episodes"] or plan.episodes.wanted is not None):
        raise UsageError("`append=True` finds the new episodes itself. Leave `episodes=` out, or filter instead.")


def check_dataset(job: Job, manifest: Mapping[str, Any], recipe: dict[str, Any], sources: Sequence[str]) -> None:
    name = _files.shown(job.output)
    if not manifest.get("recipe"):
        raise UsageError(
            f"{name}: an earlier release wrote this dataset, and its manifest cannot show how. "
            "Convert once with `overwrite=True`; from then on `append=True` works."
        )
    # A new source may bring operations of its own, and one that is no longer listed needs none.
    old, new = _recipes.for_sources(manifest["recipe"], sources), _recipes.for_sources(recipe, sources_of(manifest))
    old, new = _recipes.without_lists(old), _recipes.without_lists(new)
    if cause := _recipes.difference(old, _upgrading.as_known_to(old, new), appending=True):
        raise UsageError(
            f"{name}: this dataset was made in another way, as {cause}. Do as then, or use `overwrite=True`."
        )


def sources_of(manifest: Mapping[str, Any]) -> list[str]:
    return list(manifest.get("options", {}).get("sources", ()))


def check_intact(job: Job, manifest: Mapping[str, Any], present: Mapping[str, FileInfo]) -> None:
    """An append would undo an edit, or build on damage. It keeps an edited README, and carried files as they are."""
    for path in _edits.obstacles_to_updating(job.output, manifest["files"], present)[:1]:
        raise UsageError(
            f"{_files.shown(_files.join(job.output, path))}: {_edits.diagnosis(job.output, path, present)}, so "
            "`append=True` cannot build on it, and has changed nothing. Restore it, convert again with "
            "`overwrite=True`, or convert this dataset and the new episodes together into another folder."
        )


def in_earlier_order(plan: Plan, before: Mapping[str, Sequence[str]]) -> Plan:
    """Reads vectors in the order in which the earlier runs did, so that operations which go by position do the same."""
    now = plan.common_legend.dimension_names
    return plan.with_dimension_order(
        {field: names for field, names in before.items() if is_reordering(now.get(field), names)}
    )
