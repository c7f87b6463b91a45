"""The real LeRobot shows the right frame and joints on every row of converted ROS recordings."""

import pytest
from environments import ask
from formats import bags, filmed
from support import cli


@pytest.mark.parametrize("video", ["av1", "copy"])
def test_every_row_has_its_frame_and_its_joints(video, tmp_path):
    for kind in ("mcap-zstd", "bag"):
        bags.write(tmp_path / "bags" / kind, filmed.messages(2), kind, chunk_size=8192)
    flags = *filmed.FLAGS, "--format=lerobot", f"--video={video}", "--workers=1"
    cli("convert", tmp_path / "bags", "-o", tmp_path / "out", *flags)
    shown = ask("lerobot", "show_lerobot.py", tmp_path / "out")
    assert shown["fps"] == 30 and len(shown["rows"]) == 120
    assert shown["names"]["action"] == shown["names"]["observation.state"] == ["lift", "grip"]
    for place, row in enumerate(shown["rows"]):
        assert (filmed.number_of(row["observation.images.top"]), row["task"]) == (place % 60, "wave")
        assert (row["observation.state"].tolist(), row["action"].tolist()) == filmed.row(place % 60)
