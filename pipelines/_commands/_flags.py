"""The flags of the commands, by stage, in the order in which they apply."""

from collections.abc import Callable
from typing import Any

import click

from beam_envlog.pipelines._commands._parameters import (
    ASSIGNMENT,
    EPISODES,
    PAIRS,
    POSITIVE,
    SHARES,
    SIDES,
    SIZE,
    OutputFormats,
    join_pairs,
    names_option,
    section,
)

Flags = Callable[[Any], Any]
_PATH = click.Path(readable=False)
_EDITING = "Editing steps"


def _switch(flag: str, help: str) -> Flags:
    return click.option(flag, is_flag=True, help=help)


def _choice(flag: str, *choices: str, help: str, default: str | None = None) -> Flags:
    return click.option(flag, type=click.Choice(choices), default=default, help=help)


def _count(flag: str, help: str) -> Flags:
    return click.option(flag, type=POSITIVE, metavar="N", help=help)


def _pairs(flag: str, metavar: str, help: str) -> Flags:
    return click.option(flag, type=PAIRS, multiple=True, callback=join_pairs, metavar=metavar, help=help)


from_split: Flags = names_option("--from-split", help="Read only this split of a dataset, or these.")
final_step = _choice(
    "--final-step",
    *("auto", "filler", "action"),
    default="auto",
    help="What the final rows of other people's RLDS hold. By default a sample of them decides.",
)
_drop_filler = _switch("--drop-filler", "Remove the final row where it holds only the closing observation.")
dropping_filler: Flags = section(_EDITING, _drop_filler)

output: Flags = section(
    "Output",
    click.option("-o", "--output", required=True, metavar="OUT", type=_PATH, help="The folder to write."),
    click.option("--format", type=OutputFormats(), help="By default parquet. tfrecord is RLDS for TFDS."),
    _switch("--overwrite", "Replace an earlier dataset in OUT, once the new one is whole."),
    _switch("--resume", "Use the finished work of the same job that stopped."),
    _switch("--append", "Add the episodes that the dataset in OUT lacks."),
    _switch("--dry-run", "Show the schema, the plan and the workers, and write nothing."),
)

reading: Flags = section(
    "Reading",
    _count("--workers", "Worker processes. By default, what cores and memory allow."),
    click.option("--episodes", type=EPISODES, help="Read only the episodes with indices A up to, but not, B."),
    from_split,
    names_option("--fields", help="Decode only these fields or groups, such as observation/rgb,action."),
    _choice(
        "--alignment",
        *("rlds", "logged"),
        default="rlds",
        help="rlds (default): a row holds an observation and the action taken on it. logged: rows as stored.",
    ),
    final_step,
    _switch("--skip-damaged", "Leave out the episodes that damage touches, and list them."),
    _count("--max-episode-steps", "Cut longer episodes into pieces."),
)

picking: Flags = section(
    "Picking episodes",
    click.option("--ids", metavar="FILE", type=_PATH, help="Keep these: an id on each line, or a CSV with episode_id."),
    click.option("--exclude-ids", metavar="FILE", type=_PATH, help="Keep all but these."),
    click.option("--sample", type=click.FloatRange(0, 1), metavar="FRACTION", help="Keep a stable, random part."),
    click.option("--seed", type=int, default=0, metavar="S", help="For --sample and --shuffle. By default 0."),
    click.option(
        "--where",
        multiple=True,
        metavar="EXPR",
        help='Keep the episodes for which this holds, such as "num_steps > 10 and max(reward) > 0". Repeatable.',
    ),
    _switch("--dedupe", "Of episodes whose steps are equal, keep the first."),
    click.option("--top", metavar="N|P%", help="Keep this many of the best episodes, or this share."),
    click.option("--by", metavar="EXPR", help="What --top ranks by. By default total_reward."),
    click.option("--per", metavar="EXPR", help="Apply --top to each group that has one value of this."),
)

editing: Flags = section(
    _EDITING,
    click.option(
        "--end-at", metavar="EXPR", help='End each episode after the first step where this holds: "reward > 0".'
    ),
    click.option("--cut-at", metavar="EXPR", help="Cut episodes after every step where this holds."),
    click.option(
        "--set", "sets", type=ASSIGNMENT, multiple=True, help="Add or replace a field, or metadata/NAME. Repeatable."
    ),
    click.option("--keep-steps", metavar="EXPR", help='Keep the rows where this holds: "norm(action) > 0.001".'),
    _count("--every", "Keep rows 0, N, 2N and so on."),
    names_option("--sum-fields", help="Fields that add up over dropped rows, as the reward does."),
    click.option(
        "--map",
        "maps",
        multiple=True,
        metavar="MODULE:FUNCTION",
        help="Apply your function to each Episode. Repeatable.",
    ),
)

converting: Flags = section(
    "Converting",
    _switch("--returns-to-go", "Add the field return_to_go."),
    click.option(
        "--gamma", type=click.FloatRange(0, 1), metavar="G", help="Discount for returns and transitions. By default 1."
    ),
    _drop_filler,
    click.option("--resize", type=SIDES, help="Resize images to this height and width."),
    _choice("--resize-method", "bilinear", "nearest", help="By default nearest for depth and masks, else bilinear."),
    click.option("--normalize", metavar="STATS.json", type=_PATH, help="Scale by what stats --json printed."),
    names_option("--normalize-fields", help="By default the floats in observation and action."),
    _choice("--normalize-method", "standard", "quantile", help="By mean and deviation (default), or q01 and q99."),
    _switch("--clip", "Hold quantile-scaled values to [-1, 1]."),
    names_option("--flatten", help="Join each of these groups into one vector."),
    _count("--stack-frames", "Replace each observation by the last N."),
    names_option("--stack-fields", help="What to stack. By default observation."),
    _choice("--stack-axis", "first", "last", help="Where the new axis goes. By default first."),
    _count("--transitions", "Make N-step transitions."),
    _choice("--preset", "rllib", "vla", help="rllib: Parquet for RLlib. vla: TFRecord for Octo and OpenVLA."),
    _count("--window", "Make windows of N rows, with a mask."),
    _count("--stride", "Rows between windows. By default their length."),
    _switch("--pad", "Keep the windows that run past an episode's end, padded with zeros."),
    names_option("--select", help="Keep only these fields, after the steps above."),
    names_option("--drop", help="Remove these fields."),
    _pairs("--rename", "OLD=NEW,...", "Rename fields."),
    _pairs("--cast", "FIELD=DTYPE,...", "Cast fields."),
    _choice("--images", "png", "jpeg", help="Store images as files of this kind."),
    click.option("--jpeg-quality", type=click.IntRange(1, 100), metavar="Q", help="By default 95."),
    names_option("--image-fields", help="What --resize and --images take. By default, all that looks like an image."),
)

writing: Flags = section(
    "Writing",
    click.option(
        "--split",
        "splits",
        type=SHARES,
        multiple=True,
        callback=join_pairs,
        help="Split by episode id: train=0.9,val=0.1.",
    ),
    _switch("--shuffle", "Write the episodes in a random order."),
    _count("--num-shards", "Write exactly N balanced files for each split."),
    click.option("--shard-size", type=SIZE, help="Write files of about this size, such as 200MB."),
    click.option("--name", help="The dataset's name in TFDS. By default from OUT."),
    click.option(
        "--dataset-version", metavar="X.Y.Z", help="The dataset's version in TFDS. By default from OUT, or 1.0.0."
    ),
    click.option("--fps", type=float, metavar="F", help="Steps a second, for LeRobot. By default the source's."),
    _choice(
        "--video",
        *("av1", "h264", "lossless", "copy", "none"),
        help="How LeRobot's frames are stored. By default videos are copied, and other frames become av1.",
    ),
    _choice("--lerobot-version", "3.0", "2.1", help="By default 3.0."),
)
