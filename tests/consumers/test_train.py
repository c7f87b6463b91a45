"""`beam-envlog train` with the real LeRobot, on an ALOHA folder and a LeRobot dataset."""

import re

import numpy as np
import pytest
from environments import ask
from formats import mixed
from support import cli

ALOHA_ROWS = 14  # The other source has 5, 9 and 7.


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    recipe = mixed.write(root := tmp_path_factory.mktemp("train"))
    cli("convert", "--recipe", recipe, "-o", root / "copy", "--format", "lerobot", "--video", "lossless")
    return ask("together", "train_mixture.py", recipe, root / "copy")


def test_act_trains_on_a_weighted_mix_with_two_spawned_workers(answer):
    status, said = answer["training"]
    assert status == 0 and len(re.findall(r"loss:\d+\.\d+", said)) >= 3, said[-3000:]
    assert "'dataloader_multiprocessing_context': 'spawn'" in said and "'num_workers': 2" in said


def test_the_checkpoint_acts_without_this_package(answer):
    assert answer["loading"][0].splitlines()[-1:] == ["[1, 14]"], answer["loading"][1][-3000:]


@pytest.mark.parametrize("case", [0, 1], ids=["plain", "windows"])
def test_the_items_are_those_of_a_converted_copy(case, answer):
    (served, places), (copied, wanted_places) = answer["items"][case]
    assert len(served) == len(copied) > 0 and places == wanted_places
    for item, wanted in zip(served, copied):
        assert item.keys() == wanted.keys()
        for key, value in wanted.items():
            np.testing.assert_array_equal(item[key], value, err_msg=key, strict=True)


def test_training_takes_the_same_steps_as_on_the_copy(answer):
    assert len(answer["served"]) == 3
    for (loss, rows), (wanted, wanted_rows) in zip(answer["served"], answer["of_copy"], strict=True):
        assert (loss, rows) == (pytest.approx(wanted, rel=1e-5), wanted_rows)


def test_each_source_has_its_share_of_the_rows_that_lerobot_allows(answer):
    epochs, resumed = answer["draws"]
    drawn = np.concatenate(epochs)
    assert (drawn < ALOHA_ROWS).mean() == pytest.approx(0.75, abs=0.02)
    assert set(drawn) == {*range(5), *range(6, 13), *range(14, 18), *range(28, 34)}
    assert resumed == epochs[1][4:] and epochs[0] != epochs[1]


def test_a_run_resumes_and_its_weights_reach_the_trainer(answer):
    assert len(answer["resumed"]) == 3
    assert min(row for _, rows in answer["resumed"] for row in rows) >= ALOHA_ROWS


def test_lerobots_own_held_out_episodes_are_evaluated_once_and_not_trained_on(answer):
    """It holds out the last episode of each task."""
    rows = [own for _, own in answer["evaluated"]]
    assert max(row for own in rows[:3] for row in own) < 19
    assert [row for own in rows[3:] for row in own] == list(range(19, 35))
