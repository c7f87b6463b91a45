"""What grows with a job, on plans of up to 10 TB that are simulated: no such files exist."""

import dataclasses
import hashlib
import pickle

import apache_beam as beam
import numpy as np
from apache_beam.options.pipeline_options import PipelineOptions
from support import EXAMPLE

from beam_envlog import open_episodes, transforms
from beam_envlog._episodes import Episodes
from beam_envlog._formats import _registry
from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._range import EpisodeRange, Span
from beam_envlog._model._episode import block_of
from beam_envlog._passes._results import Results
from beam_envlog._write._job import Job, Receipt
from beam_envlog._write._roster import Roster
from beam_envlog._write._sharding import Sharding
from beam_envlog._write.layout._layout import lay_out
from beam_envlog.transforms._parcel import parcels

SPILL_BYTES, SPILL_EPISODES = 32 << 20, 8


def bytes_for_each_episode(total):
    """Of the receipts and blueprints of a shuffle."""
    job = Job("gs://bucket/datasets/out", _registry.writer("parquet", "out"), Sharding(shuffle=True)).started(True)
    count, schema = total // SPILL_BYTES * SPILL_EPISODES, block_of(open_episodes(EXAMPLE)[0]).schema
    indices, ones = np.arange(count), np.ones(count, np.int64)
    roster = Roster(indices, indices * 7919, ones, -ones, indices, 100 * ones, np.zeros(count))
    order = job.sharding.order(roster)
    order = order[np.argsort(order // SPILL_EPISODES, kind="stable")]
    frames = np.arange(SPILL_EPISODES + 1)[:, np.newaxis] * [1, SPILL_BYTES // SPILL_EPISODES]
    counts = SPILL_EPISODES, 100 * SPILL_EPISODES, SPILL_BYTES, SPILL_BYTES
    receipts = []
    for own in order.reshape(-1, SPILL_EPISODES):
        file = StoredFile(name := job.new_staged_name(), SPILL_BYTES, hashlib.sha256(name.encode()).hexdigest())
        receipts.append(Receipt("train", schema, {"spill": file}, frames.copy(), roster.take(own).pack(), *counts))
    blueprints = lay_out(job, receipts)
    assert sum(blueprint.part.episodes for blueprint in blueprints) == count
    return [sum(map(len, map(pickle.dumps, items))) / count for items in ([receipts], blueprints)]


def test_a_shuffle_passes_on_as_little_for_each_episode_at_10_tb_as_at_100_gb():
    small, large = bytes_for_each_episode(10**11), bytes_for_each_episode(10**13)
    print(f"bytes for each episode, of receipts and of blueprints: {small} at 100 GB, and {large} at 10 TB")
    assert max(large) < 128
    assert sum(large) < 1.2 * sum(small)


def many_shards(count):
    """Of 100 MB each."""
    plan = open_episodes(EXAMPLE).__plan__()[0]
    shard, spans = plan.episodes.spans[0].segment, []
    for number in range(count):
        name = hashlib.sha256(str(number).encode()).hexdigest()[:24]
        folder = f"{shard.log}/{name}"
        stamps = (shard.stamps[0]._replace(location=f"{folder}/steps.riegeli", digest=name[::-1]),)
        own = {"location": folder, "name": name, "stamps": stamps, "files": shard.files._replace(folder=folder)}
        spans.append(Span(dataclasses.replace(shard, num_episodes=1, decoded_bytes=10**8, **own), number, 0, 1))
    source = plan.sources[0]._replace(segments=[span.segment for span in spans])
    episodes = dataclasses.replace(plan.episodes, spans=tuple(spans))
    return Episodes(Results(dataclasses.replace(plan, episodes=episodes, sources=(source,))))


def test_the_graph_of_100_000_shards_is_small(gcs, out, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.endpoint)
    monkeypatch.setattr("apache_beam.internal.gcp.auth.get_service_credentials", lambda _: None)
    monkeypatch.setattr(Span, "episode_bytes", lambda span: np.array([10**8]))
    monkeypatch.delattr(EpisodeRange, "read")  # Building the graph must read none of the shards.
    pipeline = beam.Pipeline("FnApiRunner", PipelineOptions(temp_location="gs://bucket/scale"))
    episodes = pipeline | transforms.ReadEpisodes(many_shards(100_000))
    episodes | transforms.WriteEpisodesToParquet(out, shuffle=True)
    episodes | beam.combiners.Count.Globally()
    size = pipeline.to_runner_api().ByteSize()
    print(f"a graph of {size:,} bytes")
    assert size < 200_000
    ranges = pickle.loads(pickle.dumps(parcels(many_shards(50_000).__plan__()[0].ranges(), pipeline)))
    assert len(pickle.dumps(ranges)) < 1000
    assert sum(parcel.open().count for parcel in ranges.open()) == 50_000
