"""Random episodes of both kinds of final step, alone or side by side in one block."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from beam_envlog import Episode
from beam_envlog._model._block import merge
from beam_envlog._model._episode import block_of, episodes_of

examples = settings(max_examples=120, deadline=None, derandomize=True)


@st.composite
def episodes(draw, index=0):
    length = draw(st.integers(1, 9))
    ending = draw(st.sampled_from(["terminated", "truncated", "unfinished"]))
    final_step = draw(st.sampled_from(["filler", "action"]))
    rng, rows = np.random.default_rng(draw(st.integers(0, 1000))), np.arange(length)
    acts = rows < length - (final_step == "filler")
    steps = {
        "observation": {"x": rng.integers(9, size=(length, 2)).astype(float), "t": rows},
        "action": rng.integers(-1, 2, (length, 2)) * acts[:, None] * 1.0,
        "reward": rng.integers(-2, 5, length) * acts * 0.25,
        "discount": rng.choice([1, 1, 0.5], length) * acts,
        "is_first": rows == 0,
        "is_last": rows == length - 1,
        "is_terminal": (rows == length - 1) & (ending == "terminated"),
    }
    return Episode(steps, index=index, id=f"e/{index}", ending=ending, final_step=final_step)


neighbours = st.integers(1, 5).flatmap(lambda count: st.tuples(*map(episodes, range(count))))


def together(step, given):
    return [episode for block in step.apply(merge(list(map(block_of, given)))) for episode in episodes_of(block)]


def num_actions(episode):
    return episode.num_steps - (episode.final_step == "filler")
