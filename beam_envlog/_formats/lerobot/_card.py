"""The dataset card, which Hugging Face shows."""

import json
import re
from typing import Any

from beam_envlog._model._legend import Legend


def render(legend: Legend, info: dict[str, Any]) -> str:
    licence = legend.text("license")
    is_known = re.fullmatch(
        r"mit|(apache|bsd|cc0|cc|gpl|lgpl|mpl|odc)(-[a-z0-9.]+)+", name := licence.lower().replace(" ", "-")
    )
    header = {"license": name if is_known else "other"} if licence else {}
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        'task_categories: ["robotics"]',
        'tags: ["LeRobot"]',
        'configs: [{"config_name": "default", "data_files": "data/*/*.parquet"}]',
        "---",
        "",
        f"A LeRobot {info['codebase_version']} dataset of {info['total_episodes']:,} episodes and "
        f"{info['total_frames']:,} frames, at {info['fps']:g} frames a second. "
        f"[meta/info.json](meta/info.json) lists its features.",
    ]
    for key in ("description", "license", "citation"):
        if text := legend.text(key):
            # The fence is longer than any in the text, so that it stays text.
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            lines += ["", f"## {key.capitalize()}", "", fence, text, fence]
    return "\n".join(lines) + "\n"
