"""ROS bags and MCAP files. Private."""

import math

from beam_envlog._formats._format import Format
from beam_envlog._system._flags import Flag, Kind, number, pairs


def _field_and_topic(text: str) -> str:
    field, _, topic = (part.strip() for part in text.partition("="))
    if not topic or not all(field.split("/")):
        raise ValueError
    return f"{field}={topic}"


def _topic_or_rate(text: str) -> str | float:
    try:
        rate = float(text)
    except ValueError:
        rate = None
    if not text.strip() or (rate is not None and not 0.001 <= rate <= 1e6):
        raise ValueError
    return text.strip() if rate is None else rate


def _latency(text: str) -> float:
    if not math.isfinite(seconds := float(text)) or abs(seconds) > 86_400:
        raise ValueError
    return seconds


TOPIC = Flag(
    "--topic",
    Kind("FIELD=TOPIC[.PATH]", _field_and_topic, "of the form action=/leader/joint_states.position", join=tuple),
    "A field from a ROS topic, or from a part of its messages. Repeatable. By default all pictures and plain numbers.",
)
CLOCK = Flag(
    "--clock",
    Kind("TOPIC|HZ", _topic_or_rate, "a topic, or rows a second"),
    "A row for each of this topic's messages, or so many a second. By default the first camera.",
)
LATENCY = Flag(
    "--latency",
    pairs("TOPIC=SECONDS", _latency, "/top/image_raw=0.05"),
    "This topic shows the world as it was so long before its stamps.",
)
MAX_AGE = Flag(
    "--max-age",
    number("SECONDS", float, 0, 86_400),
    "An older observation is damage. By default 0.25, or three of its topic's periods if that is more.",
)
EPISODE_TOPIC = Flag(
    "--episode-topic",
    Kind("TOPIC[.PATH]"),
    "An episode for each run in which this is true, or has one value. By default a recording is an episode.",
)

FORMAT = Format(
    "ros",
    ("*.mcap", "*.bag", "*.bag.active", "*.db3", "*.mcap.zstd", "*.db3.zstd", "metadata.yaml"),
    ".ros._planning:RosReader",
    reading_options=(TOPIC, CLOCK, LATENCY, MAX_AGE, EPISODE_TOPIC),
    modules=("mcap", "rosbags"),
)
