import pytest
from environments import ask, run
from support import EXAMPLE, ROOT, cli, recorded

from beam_envlog import open_episodes


@pytest.mark.parametrize("name", ["with_ray.py", "with_torch.py"])
def test_examples(name):
    totals = run("ray", ROOT / "examples" / name, EXAMPLE).splitlines()[-2 if "torch" in name else -1 :]
    assert set(map(float, totals)) == {11_987}


def test_rllib_clones_the_expert(out, tmp_path):
    cli("convert", EXAMPLE, "-o", out, "--where", "metadata.policy == 'expert'", "--preset", "rllib", "--shuffle")
    (tmp_path / "pick.py").write_text("rgb = lambda e: e.with_steps(observation=e.steps['observation']['rgb'])")
    cli(
        "convert",
        recorded("images"),
        "-o",
        tmp_path / "frames",
        "--map",
        f"{tmp_path}/pick.py:rgb",
        "--preset",
        "rllib",
    )
    before, after, shape, dtype = ask(
        "ray", "train_rllib.py", out / "data" / "train", tmp_path / "frames" / "data" / "train"
    )
    print(f"RLlib's return rose from {before} to {after}")
    assert after > max(150, 3 * before)
    assert (shape, dtype) == ((2, 160, 160, 3), "float32")


def test_a_pipeline_fills_a_reverb_table():
    size, (actions, observations, rewards) = ask(
        "reverb", "serve_reverb.py", ROOT / "examples" / "fill_reverb.py", EXAMPLE
    )
    episodes = [episode for episode in open_episodes(EXAMPLE) if episode.num_steps > 20]
    assert size == sum(episode.num_steps - 20 for episode in episodes)
    starts = [
        [episode.steps[name][:20].tolist() for name in ("action", "observation", "reward")] for episode in episodes
    ]
    assert [actions, observations, rewards] in starts
