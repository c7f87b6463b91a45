"""What the recipe in examples/merge must give, worked out row by row from the sources' own tables."""

import json

import numpy as np
import pyarrow.parquet as pq
from support import ROOT

EXAMPLE = ROOT / "examples" / "merge"
JOINTS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
STACKING = ("bob/5", "carol/2")


def shown(frame):
    """The step and the episode that a frame's bars stand for."""
    return tuple(np.packbits(np.asarray(frame)[12::24, 4::8, 0] > 125, axis=1).ravel().tolist())


def expected_rows():
    rows = []
    for number, name in enumerate(("alice", "bob", "carol")):
        info = json.loads((EXAMPLE / "raw" / name / "meta" / "info.json").read_text())
        order = [info["features"]["action"]["names"].index(joint) for joint in JOINTS]
        table = pq.read_table(next((EXAMPLE / "raw" / name / "data").rglob("*.parquet"))).to_pylist()
        for episode in range(info["total_episodes"]):
            if name == "bob" and episode in (3, 7):
                continue
            own = [row for row in table if row["episode_index"] == episode][:: info["fps"] // 15]
            moving = [t for t in range(len(own) - 1) if own[t + 1]["action"] != own[t]["action"]]
            for row in own[max(moving[0] - 1, 0) : moving[-1] + 2]:
                action, state = (np.float32(row[key])[order] for key in ("action", "observation.state"))
                rows.append(
                    {
                        "id": f"{name}/{episode}",
                        "shown": (row["frame_index"], 16 * number + episode),
                        "has_wrist": name == "carol",
                        "task": "stack the cubes" if f"{name}/{episode}" in STACKING else "put the cube in the bowl",
                        "action": [*(action[:5] - state[:5]).tolist(), action[5].item()],
                        "state": [*state.tolist(), *[0] * 26],
                    }
                )
    return rows
