"""D4RL: one flat table of transitions in an HDF5 file. Private."""

import re

from beam_envlog._formats._format import Format
from beam_envlog._system._flags import Flag, Kind


def _episode_ends(text: str) -> str | int:
    text = text.strip().lower()
    if not re.fullmatch(r"(terminals|timeouts|runs)|((terminals|timeouts|runs|every):)?0*[1-9]\d*", text):
        raise ValueError
    return int(text) if text.isdigit() else text


EPISODE_ENDS = Flag(
    "--episode-ends",
    Kind("RULE", _episode_ends, "timeouts, terminals, runs, a number of steps, or such as runs:1000 or every:1000"),
    "Where D4RL's episodes end, if its flags mislead: at timeouts, terminals or runs, or also after N steps.",
)

FORMAT = Format(
    "d4rl", ("*.hdf5", "*.h5"), ".d4rl._reading:D4rlReader", reading_options=(EPISODE_ENDS,), modules=("h5py",)
)
