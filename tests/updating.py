"""Removes, patches and replaces episodes of a dataset by giving the layout what an append would find."""

from unittest import mock

import numpy as np

from beam_envlog import write_episodes
from beam_envlog._model._episode import place_of
from beam_envlog._model._episode_keys import settled
from beam_envlog._passes._loop import uncounted
from beam_envlog._write import _stages
from beam_envlog._write._roster import Roster
from beam_envlog._write.appending import _arrivals
from beam_envlog._write.layout import _layout


def all_are_new(job, ledger, tally, old, new):
    return np.zeros(len(new.names), bool)


def update(output, removed=(), patched=(), added=(), successors=None, **options):
    """Episodes are known by the index that they were first written with. `successors` has the old one for each new."""

    def lay_out(job, provenance, staged, tallies=()):
        with mock.patch.object(_layout, "lay_out"), mock.patch.object(_arrivals, "sift", all_are_new):
            _, tally = real(job, provenance, staged, tallies)
        new = [receipt for own in staged for receipt in own.receipts]
        old = _stages._ledger.decode(job.output, _stages._folder.Folder(job).dataset()).parts
        origins = Roster.join([Roster.unpack(part.roster) for part in old]).origins
        left_out = np.concatenate([np.isin(origins, removed), np.zeros(sum(own.episodes for own in new), bool)])
        blocks = (settled(block.take([slot])) for block, slot in map(place_of, patched))
        patches = uncounted([own for own in job.writer.operations() if not own.is_costly], blocks)
        return _layout.lay_out(job, new, old, left_out, patches, successors or {}), tally

    real = _stages.lay_out
    with mock.patch.object(_stages, "lay_out", lay_out):
        write_episodes(added, output, append=True, **options)
