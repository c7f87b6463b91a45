"""Recordings in every container. The real libraries write them, and a killed recorder is imitated by editing files."""

import pickle
import shutil
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest
import yaml
from formats import bags
from formats.bags import Sent, at
from rosbags import rosbag1, rosbag2
from support import PUBLIC

from beam_envlog._formats.ros.containers import open_recording
from beam_envlog._system import _cache, _files
from beam_envlog.errors import DamageError, UsageError

TEXT = "std_msgs/msg/String"


def made_up(count=40, start=0, picture_bytes=6000):
    noise, sent = np.random.default_rng(start), []
    for tick in range(start, start + count):
        sent.append(Sent("/small", at(tick), TEXT, b"\0\1\0\0small %d" % tick))
        if tick % 2:
            sent.append(Sent("/large", at(tick + 0.5), TEXT, b"\0\1\0\0" + noise.bytes(picture_bytes) + b"."))
    return sent


def expected(sent, topics=("/small", "/large"), start=0, end=2**64):
    own = [(own.topic, own.arrival, own.fields) for own in sent if own.topic in topics and start <= own.arrival < end]
    return sorted(own, key=lambda message: message[1])


def read(recording, topics=None, *span):
    found = recording.messages(recording.topics if topics is None else topics, *span)
    return [(topic, arrival, bytes(data)) for topic, arrival, data in found]


def opened(path):
    _cache.indexes.clear()
    return open_recording(str(path))


def data_file(path):
    return path if path.is_file() else next(own for own in path.iterdir() if own.suffix != ".yaml")


@pytest.mark.parametrize("kind", bags.KINDS)
def test_every_container_gives_its_messages(tmp_path, kind):
    sent = made_up()
    recording = pickle.loads(pickle.dumps(opened(bags.write(tmp_path / "a", sent, kind, chunk_size=20_000))))
    _cache.indexes.clear()
    assert {name: topic.count for name, topic in recording.topics.items()} == {"/large": 20, "/small": 40}
    assert (recording.start, recording.end, recording.is_cut_off) == (at(0), at(39.5), False)
    assert recording.is_indexed == (kind not in ("mcap-unchunked", "mcap-chunk-index", "mcap-no-summary"))
    topic = recording.topics["/small"]
    assert topic.type.replace("/msg/", "/") == "std_msgs/String"
    assert topic.definition.strip() == (b"" if kind == "sqlite-old" else b"string data")
    assert read(recording) == expected(sent)
    assert read(recording, ["/small"], at(7), at(21)) == expected(sent, ["/small"], at(7), at(21))
    assert [message.arrival for message in recording.sample("/large", 2)] == [at(1.5), at(3.5)]


@pytest.mark.parametrize("kind", ["mcap-zstd", "mcap-unchunked", "bag", "sqlite"])
def test_messages_written_out_of_order_come_in_order(tmp_path, kind):
    sent = made_up(picture_bytes=150_000)
    sent = [sent[place] for place in np.random.default_rng(0).permutation(len(sent))]
    recording = opened(bags.write(tmp_path / "a", sent, kind, sort=False))
    assert read(recording) == expected(sent)
    assert read(recording, None, at(9), at(30)) == expected(sent, start=at(9), end=at(30))


@pytest.mark.parametrize(
    "kind", ["mcap", "mcap-zstd", "mcap-lz4", "mcap-unchunked", "bag", "bag-bz2", "bag-lz4", "sqlite", "folder"]
)
@pytest.mark.parametrize("zeros", [0, 5000])
def test_a_recording_that_was_cut_off_gives_its_start(tmp_path, kind, zeros):
    sent = made_up()
    path = bags.write(tmp_path / "a", sent, kind, chunk_size=20_000)
    file = data_file(path)
    content, counts = file.read_bytes(), []
    for size in (*range(len(content) // 3, len(content), 19_997), len(content) - 3):
        file.write_bytes(content[:size] + bytes(0 if kind == "sqlite" else zeros))
        recording = opened(path)
        found = read(recording)
        assert recording.is_cut_off or len(found) == len(sent)
        assert found == expected(sent)[: len(found)]
        assert len(found) == sum(topic.count for topic in recording.topics.values())
        counts.append(len(found))
    assert counts == sorted(counts)
    assert counts[len(counts) // 2] >= 20
    assert counts[-1] >= len(sent) - (6 if kind == "sqlite" else 0)


@pytest.mark.parametrize("kind", ["bag", "bag-lz4"])
def test_the_chunk_that_a_killed_ros1_recorder_left_open_is_read(tmp_path, kind):
    path = bags.write(tmp_path / "a", sent := made_up(), kind)
    content = bytearray(path.read_bytes())
    struct.pack_into("<Q", content, content.index(b"index_pos=") + 10, 0)
    place = content.index(b"size=") + 5
    _, length = struct.unpack_from("<II", content, place)
    struct.pack_into("<II", content, place, 0, 0)
    path.write_bytes(content[: place + 8 + length])
    assert opened(path).is_cut_off
    assert read(opened(path)) == expected(sent)


def test_messages_in_sqlites_log_are_read_and_the_folder_is_left_alone(tmp_path):
    path = bags.write(tmp_path / "a", sent := made_up(), "sqlite")
    (path / "metadata.yaml").unlink()
    with closing(sqlite3.connect(data_file(path))) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("INSERT INTO messages (topic_id, timestamp, data) VALUES (1, ?, ?)", (at(50), b"late"))
        database.commit()
        killed = shutil.copytree(path, tmp_path / "killed")
    before = {file: file.read_bytes() for file in killed.iterdir()}
    recording = opened(killed)
    assert recording.is_cut_off
    assert read(recording) == [*expected(sent), ("/small", at(50), b"late")]
    assert {file: file.read_bytes() for file in killed.iterdir()} == before


@pytest.mark.parametrize("kind", ["mcap", "mcap-zstd", "mcap-lz4", "mcap-unchunked", "mcap-no-summary", "bag-bz2"])
def test_a_changed_byte_fails_a_checksum(tmp_path, kind):
    path = bags.write(tmp_path / "a", made_up(), kind)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamageError, match=path.name):
        read(opened(path))


@pytest.mark.parametrize("kind", ["mcap-zstd", "mcap-no-summary", "bag", "bag-lz4"])
def test_no_damage_to_the_framing_escapes_as_another_error(tmp_path, kind):
    path = bags.write(tmp_path / "a", made_up(4, picture_bytes=5), kind, chunk_size=100)
    content, refused = path.read_bytes(), 0
    for place in range(13, len(content), 13):
        if content[place : place + 2] != b"  ":
            path.write_bytes(content[:place] + bytes([content[place] ^ 0x81]) + content[place + 1 :])
            try:
                recording = opened(path)
                assert len(read(recording)) == sum(topic.count for topic in recording.topics.values())
            except DamageError:
                refused += 1
    assert refused > 10


def test_a_chunk_that_claims_too_much_is_refused(tmp_path):
    path = bags.write(tmp_path / "a", made_up(), "mcap-zstd")
    content = bytearray(path.read_bytes())
    struct.pack_into("<Q", content, content.index(b"\4\0\0\0zstd") - 12, 2**40)
    path.write_bytes(content)
    with pytest.raises(DamageError, match="claims 1,099,511,627,776 bytes"):
        read(opened(path))


def test_a_bags_counts_are_held_against_its_chunks(tmp_path):
    path = bags.write(tmp_path / "a", made_up(), "bag")
    path.write_bytes(path.read_bytes()[:-4] + struct.pack("<I", 21))
    with pytest.raises(DamageError, match="does not hold the messages that the index lists"):
        read(opened(path))


@pytest.mark.parametrize("kind", ["sqlite", "folder-file"])
def test_the_parts_of_a_folder_are_one_recording(tmp_path, kind):
    (folder := tmp_path / "all").mkdir()
    sent, names = [], []
    for number in range(3):
        sent += (own := made_up(4, 4 * number))
        file = data_file(path := bags.write(tmp_path / f"p{number}", own, kind, metadata={"": {"task": "007"}}))
        names.append(file.rename(folder / f"all_{number + 9}{''.join(file.suffixes)}").name)
    assert opened(folder).is_cut_off
    assert read(opened(folder)) == expected(sent)
    listing = yaml.safe_load((path / "metadata.yaml").read_text())
    stated = listing["rosbag2_bagfile_information"]
    stated["relative_file_paths"] = [f"all/{name}" for name in names]
    for topic in stated["topics_with_message_count"]:
        topic["message_count"] *= 3
    (folder / "metadata.yaml").write_text(yaml.safe_dump(listing))
    recording = opened(folder)
    assert (recording.is_cut_off, recording.metadata) == (False, {"custom_data": {"task": "007"}})
    assert read(recording, None, at(3), at(9)) == expected(sent, start=at(3), end=at(9))
    stated["topics_with_message_count"][0]["message_count"] += 1
    (folder / "metadata.yaml").write_text(yaml.safe_dump(listing))
    with pytest.raises(DamageError, match="counts 13 messages of /small, and the parts hold 12"):
        opened(folder)
    (folder / names[1]).unlink()
    with pytest.raises(DamageError, match=f"{names[1]} is missing"):
        opened(folder)
    (folder / "metadata.yaml").unlink()
    with pytest.raises(DamageError, match="a part is missing"):
        opened(folder)


@pytest.mark.parametrize("kind", ["mcap", "mcap-no-summary"])
def test_mcap_has_metadata(tmp_path, kind):
    metadata = {"episode": {"task": "fold"}}
    assert opened(bags.write(tmp_path / "a", made_up(2), kind, metadata=metadata)).metadata == metadata


@pytest.mark.parametrize("kind", ["mcap", "bag", "sqlite"])
def test_a_topic_with_two_types_matters_only_if_it_is_asked_for(tmp_path, kind):
    sent = [*made_up(4), bags.plain("/large", at(9), 1.0)]
    recording = opened(bags.write(tmp_path / "a", sent, kind))
    assert read(recording, ["/small"]) == expected(sent, ["/small"])
    with pytest.raises(UsageError, match=r"/large mixes .*String and .*Float64"):
        recording.messages(["/large"])


def test_only_what_is_needed_is_read(tmp_path, monkeypatch):
    sizes, real = [], _files.read
    paths = [bags.write(tmp_path / "a", made_up(picture_bytes=300_000), kind) for kind in ("bag", "mcap")]
    bag, mcap = map(opened, paths)
    monkeypatch.setattr(_files, "read", lambda *span: sizes.append(len(content := real(*span))) or content)
    assert len(read(bag, ["/small"])) == 40
    assert sum(sizes) < paths[0].stat().st_size / 10
    sizes.clear()
    assert len(read(mcap, None, at(11), at(12))) == 2
    assert sum(sizes) < paths[1].stat().st_size / 4


@pytest.mark.parametrize("kind", ["mcap-zstd", "bag", "sqlite", "folder-file"])
def test_a_store_without_paths_is_read(tmp_path, kind, monkeypatch):
    """The disk stands in for a bucket."""
    path = bags.write(tmp_path / "a", sent := made_up(), kind)
    monkeypatch.setattr(type(_files.store_of(str(path))), "opens_by_path", False)
    assert read(opened(path)) == expected(sent)


@pytest.mark.parametrize(
    "path", [*sorted(PUBLIC.glob("ros/*/*.bag")), *PUBLIC.glob("ros/neato")], ids=lambda path: path.name
)
def test_public_recordings_give_what_rosbags_gives(path):
    recording, theirs = opened(path), {}
    with (rosbag2 if path.is_dir() else rosbag1).Reader(path) as reader:
        for connection, arrival, data in reader.messages():
            theirs.setdefault(connection.topic, []).append((connection.topic, arrival, bytes(data)))
    assert {name: own.count for name, own in recording.topics.items() if own.count} == {
        name: len(own) for name, own in theirs.items()
    }
    names = [name for name, topic in recording.topics.items() if not topic.other_types]
    assert set(recording.topics) - set(names) <= {"/tf"}
    assert sorted(read(recording, names)) == sorted(message for name in names for message in theirs.get(name, []))
