import h5py
import numpy as np
from scipy.spatial.transform import Rotation
from support import ROOT, cli

from beam_envlog import open_episodes

MIX = ROOT / "examples" / "mix"


def turns(columns):
    first, second = columns[:, :3], columns[:, 3:]
    return Rotation.from_matrix(np.stack([first, second, np.cross(first, second)], axis=2))


def test_the_guide_mixes_three_robots(out):
    recipe = (MIX / "recipe.yaml").read_text()
    assert recipe in (ROOT / "docs/guides/mixing-robots.md").read_text() and len(recipe.splitlines()) < 25
    cli("convert", "--recipe", MIX / "recipe.yaml", "-o", out)
    aloha, _, hand, _, lift, _ = episodes = list(open_episodes(out))
    assert {(own.fps, own.num_steps) for own in episodes} == {(10, 10)}
    groups = [(min(own.dimensions), own.kind, own.rotation) for own in lift.groups["action"].values()]
    assert groups[4:] == [
        *((14, "delta", None), (17, "delta", "6d"), (23, "absolute", None)),
        *((24, "absolute", None), (27, "absolute", "6d"), (33, "absolute", None)),
    ]

    with h5py.File(MIX / "raw/aloha/episode_0.hdf5") as file:
        np.testing.assert_array_equal(aloha.steps["action"], np.pad(file["action"][::5], ((0, 0), (0, 20))))

    stored = open_episodes(MIX / "raw/hand.zarr.zip")[0].steps["action"]
    assert (
        turns(hand.steps["action"][:, 27:33])
        .approx_equal(Rotation.from_quat(np.roll(stored[:, 3:7], -1, 1)), 1e-5)
        .all()
    )

    # The thinned commands still take the hand from each kept pose to the next.
    action, state = lift.steps["action"][:-1], lift.steps["observation"]["state"]
    np.testing.assert_allclose(0.05 * action[:, 14:17], np.diff(state[:, 14:17], axis=0), atol=1e-6)
    commanded = Rotation.from_rotvec(0.5 * turns(action[:, 17:23]).as_rotvec())
    assert (commanded * turns(state[:-1, 17:23])).approx_equal(turns(state[1:, 17:23]), 1e-5).all()
    assert set(action[:, 23]) == {-1, 1}
