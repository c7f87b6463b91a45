"""Runs our command, with the keys of episodes or with all work on them taken out: with|without ARGUMENTS"""

import sys

import numpy as np

from beam_envlog._model import _episode_keys
from beam_envlog._model._block import Block
from beam_envlog._passes import _fingerprints
from beam_envlog._passes._recording import Recorder
from beam_envlog.pipelines.cli import main

if sys.argv.pop(1) == "without":
    Block.with_keys = lambda block, keyed: block
    _episode_keys.settled = lambda block: block
    Recorder.watched = lambda recorder, item: item
    _fingerprints.key_numbers = lambda keys: np.zeros(len(keys), np.uint64)
sys.exit(main())
