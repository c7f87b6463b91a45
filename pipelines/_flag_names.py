"""The library's messages name Python arguments and transforms, in backticks. The command names its flags."""

import re

_SAME_NAME = """alignment append clip dataset_version episodes fields final_step format fps image_fields lerobot_version
    max_episode_steps name num_shards overwrite preset resume seed shard_size shuffle skip_damaged video workers"""
_FLAGS = {
    **{name: f"--{name}".replace("_", "-") for name in _SAME_NAME.split()},
    "method": "--normalize-method",
    "split": "--from-split",
    "splits": "--split",
    "version": "--dataset-version",
    "AddReturnsToGo": "--returns-to-go",
    "AddReturnsToGo.gamma": "--gamma",
    "CastFields": "--cast",
    "CutEpisodes": "--cut-at",
    "CutEpisodes.first_only": "--end-at",
    "DedupeEpisodes": "--dedupe",
    "DropFields": "--drop",
    "DropFiller": "--drop-filler",
    "EncodeImages": "--images",
    "EncodeImages.fields": "--image-fields",
    "EncodeImages.quality": "--jpeg-quality",
    "FilterByIds": "--ids",
    "FilterByIds.exclude": "--exclude-ids",
    "FilterEpisodes": "--where",
    "FlattenField": "--flatten",
    "KeepEvery": "--every",
    "KeepEvery.sum_fields": "--sum-fields",
    "KeepSteps": "--keep-steps",
    "KeepSteps.sum_fields": "--sum-fields",
    "MapEpisodes": "--map",
    "Normalize": "--normalize",
    "Normalize.clip": "--clip",
    "Normalize.fields": "--normalize-fields",
    "Normalize.method": "--normalize-method",
    "RenameFields": "--rename",
    "ResizeImages": "--resize",
    "ResizeImages.fields": "--image-fields",
    "ResizeImages.method": "--resize-method",
    "SampleEpisodes": "--sample",
    "SampleEpisodes.seed": "--seed",
    "SelectFields": "--select",
    "SetField": "--set",
    "StackFrames": "--stack-frames",
    "StackFrames.axis": "--stack-axis",
    "StackFrames.fields": "--stack-fields",
    "ToRLlib": "--preset rllib",
    "ToTransitions": "--transitions",
    "ToTransitions.gamma": "--gamma",
    "ToWindows": "--window",
    "ToWindows.pad": "--pad",
    "ToWindows.stride": "--stride",
    "TopEpisodes": "--top",
    "TopEpisodes.by": "--by",
    "TopEpisodes.per": "--per",
}
_MENTION = re.compile(
    r'`(?P<name>\w+)(?P<argument>\.\w+)?(?:=(?P<value>[^`]*)|\("(?P<field>\w+)", "(?P<to>[^`]*)"\))?`'
)


def with_flags(message: str) -> str:
    def translate(match: re.Match[str]) -> str:
        flag = _FLAGS.get(match["name"] + (match["argument"] or "")) or _FLAGS.get(match["name"])
        if not flag:
            return match[0]
        if match["field"]:
            return f'{flag} "{match["field"]}={match["to"]}"'
        return flag if match["value"] in (None, "", "True") else f"""{flag} {match["value"].strip("'")}"""

    return _MENTION.sub(translate, message)
