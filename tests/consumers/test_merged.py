"""The real LeRobot loads what the recipe in examples/merge writes."""

import numpy as np
from environments import ask
from recipes import merged
from support import cli


def test_lerobot_shows_the_right_names_tasks_statistics_and_frames(out):
    cli("convert", "--recipe", merged.EXAMPLE / "recipe.yaml", "-o", out)
    answer, expected = ask("lerobot", "show_lerobot.py", out), merged.expected_rows()
    rows = answer["rows"]
    assert answer["fps"] == 15
    assert answer["names"]["action"] == answer["names"]["observation.state"][:6] == merged.JOINTS
    assert [merged.shown(row["observation.images.front"]) for row in rows] == [row["shown"] for row in expected]
    for row, own in zip(rows, expected, strict=True):
        wrist = row["observation.images.wrist"]
        assert merged.shown(wrist) == own["shown"] if own["has_wrist"] else wrist.max() < 3
        assert bool(row["observation.images.wrist_is_null"]) != own["has_wrist"]
        assert (row["task"], row["action"].tolist()) == (own["task"], own["action"])
        assert row["observation.state"].tolist() == own["state"]
    for key, name in (("action", "action"), ("observation.state", "state")):
        values = np.array([row[name] for row in expected])
        for measure in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(answer["stats"][key][measure], getattr(values, measure)(axis=0), atol=1e-5)
