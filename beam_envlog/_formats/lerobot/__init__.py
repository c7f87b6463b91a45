"""LeRobot datasets, v3.0 and v2.1. Private."""

from beam_envlog._formats._format import Format, Preset
from beam_envlog._system._flags import Flag, Kind, choice, number
from beam_envlog.operations._editing._describing import GROUPS

FORMAT = Format(
    "lerobot",
    ("info.json",),
    ".lerobot.reading._planning:LeRobotReader",
    ".lerobot.writing._writer:LeRobotWriter",
    writing_options=(
        Flag("--fps", number("F", float), "Steps a second, for LeRobot. By default the source's."),
        Flag(
            "--video",
            choice("av1", "h264", "lossless", "copy", "none"),
            "How LeRobot's frames are stored. By default videos are copied, and other frames become av1.",
        ),
        Flag(
            "--lerobot-version",
            choice("3.0", "2.1"),
            "By default 3.0.",
            convert=lambda version: str(version).removeprefix("v"),
        ),
        Flag(
            "--groups",
            GROUPS,
            "GR00T's groups of the written state and action, as in --source-groups. By default the episodes' own.",
        ),
        Flag(
            "--repo-id", Kind("NAME"), "The name that LeRobot will open it by, for its scores. By default the source's."
        ),
    ),
    presets=(Preset("groot", "LeRobot v2.1 with GR00T's modality.json."),),
    modules=("av",),
)
