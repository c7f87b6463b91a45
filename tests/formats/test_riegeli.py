import itertools

import forging
import numpy as np
import pytest
from fuzz import targets
from support import PUBLIC, needs_public

import beam_envlog
from beam_envlog._formats.envlogger._steps import StepColumns
from beam_envlog._formats.envlogger.riegeli._file import ChunkError, RiegeliFile
from beam_envlog._formats.envlogger.riegeli._hash import highway_hash
from beam_envlog._system._protobuf import varint
from beam_envlog.errors import _MalformedError


def records(content):
    return [bytes(record) for record in RiegeliFile(targets.MemoryWindow(content))]


def test_hash_vectors():
    inputs = (b"", b"abc", bytes(range(53)))
    assert list(map(highway_hash, inputs)) == [0x72C3B1E9C0139FE1, 0x672FE946C18D0ED9, 0x5CF2AEE15870D288]


@needs_public
def test_files_of_other_writers():
    golden = sorted((PUBLIC / "riegeli_rs" / "golden").iterdir())
    assert len(golden) == 6
    for path in golden:
        assert records(path.read_bytes()) == [b"record_%06d" % number for number in range(100)]
    assert len(records((PUBLIC / "riegeli_wfa" / "simple_message_riegeli").read_bytes())) == 23


@pytest.mark.parametrize("gap", range(0, 66, 5))
def test_a_block_header_can_interrupt_anything(gap):
    file = bytearray(forging.simple_file([]))
    forging.append_chunk(file, "p", bytes(forging.BLOCK - len(file) - 40 - gap))
    forging.append_chunk(file, "r", b"\0\1\5hello", 1, 5)
    assert records(bytes(file)) == [b"hello"]


def transposed(header, rest=b""):
    header = b"".join(map(varint, header))
    return b"\0" + varint(len(header)) + header + rest


@pytest.mark.parametrize(
    ("chunk", "cause"),
    [
        (("r", b"\0\1\5hello", 1, 2**40), "limit of 2,147,483,647 bytes"),
        (("r", b"\0\1\5hello", 2**50, 5), "limit of 134,217,728 records"),
        (("r", b"\0\1\5hello", 2**26, 5), "fewer records"),
        (("r", b"\0\1\5hello", 1, 2**30), "another size"),
        (("r", b"q\2\1\5hello", 1, 5), "unknown compression"),
        (("r", b"b\3\xff\x7f\0", 1, 5), "claims more bytes"),
        (("r", b"b\2\1\x06", 1, 5), "another size"),  # Brotli for nothing at all
        (("x", b"\0", 1, 5), "unknown type"),
        (("t", transposed([2**40, 0]), 1, 5), "more buffers"),
        (("t", transposed([0, 0, 2**40]), 1, 5), "more states"),
        (("t", transposed([0, 0, 2, 0, 0, 3, 2, 0]), 1, 2**30), "broken state machine"),  # a loop of implicit states
        (("t", transposed([0, 0, 1, 2, 0, 0]), 1, 5), "never ends"),
        (("t", transposed([0, 0, 1, 14, 0, 0], b"\3" * 100), 1, 5), "too deeply"),
        (("t", transposed([0, 0, 1, 3, 0, 0]), 1, 2**30), "more or less"),
    ],
)
def test_a_chunk_that_lies_is_refused(chunk, cause):
    with pytest.raises(ChunkError, match=f"byte 64 .*{cause}"):
        records(forging.riegeli(*chunk))


def nested(depth):
    return {"k": nested(depth - 1)} if depth else 1.0


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (nested(70), "limit of 64 levels"),
        (forging.field(1, forging.datum([2**40, 2**40], forging.field(13, b"abc"))), "shape does not match"),
        (forging.field(1, forging.datum([2], forging.field(13, b"abc"))), "shape does not match"),
        (forging.field(1, forging.datum([1] * 40, forging.field(13, b"a"))), "limit of 31 dimensions"),
        (dict.fromkeys(map(str, range(100_001))), "limit of 100,000 fields"),
        (b"\xff\xff", "not EnvLogger data"),
    ],
    ids=["nesting", "huge shape", "wrong shape", "rank", "fields", "garbage"],
)
def test_steps_past_a_limit_are_refused(tmp_path, value, cause):
    episodes = beam_envlog.open_episodes(forging.log_of_observations(tmp_path, [value]))
    with pytest.raises(beam_envlog.DamageError, match=f"steps.riegeli: the chunk at byte 64 .*{cause}"):
        episodes[0]


def test_forms_that_only_cpp_writers_use(tmp_path):
    big_ints = forging.field(1, forging.datum([2], forging.field(10, b"\xff") + forging.field(10, b"\1\0")))
    unpacked = forging.field(1, forging.datum([2], b"\x18\x07\x18\x08"))
    no_elements = forging.field(1, forging.datum([0, 3], b""))
    value = {"ints": big_ints, "unpacked": unpacked, "empty": no_elements, "deep": nested(40)}
    observation = beam_envlog.open_episodes(forging.log_of_observations(tmp_path, [value]))[0].steps["observation"]
    assert observation.keys() == {"ints", "unpacked", "deep"}
    np.testing.assert_array_equal(observation["ints"], np.array([[-1, 256]]), strict=True)
    np.testing.assert_array_equal(observation["unpacked"], np.array([[7, 8]], np.int32), strict=True)


def test_the_fuzzers_seeds_reach_the_end_of_each_parser():
    assert {seed[0] for seed in targets.seeds() if targets.parse(seed)} == {0, 1, 2}


def columns_of(steps):
    """What the decoder makes of these steps, as values by path and row."""
    decoder = StepColumns(len(steps), sum(map(len, steps)), lambda path: path != ("unwanted",))
    decoder.add(b"".join(steps), np.cumsum([0, *map(len, steps)]), 0, len(steps))
    found = {}
    for path, form, rows, values, shapes in decoder.finish():
        if shapes is not None:
            pieces = np.split(values, np.cumsum(shapes.prod(axis=1))[:-1])
            values = np.fromiter(map(np.reshape, pieces, shapes), object, len(rows))
        for place, row in enumerate(rows.tolist()):
            value = None if values is None else np.asarray(values[place])
            found[repr(path), row] = form, None if value is None else (value.shape, repr(value.tolist()))
    return found


def test_a_step_that_nearly_repeats_another_is_decoded_as_it_is_alone():
    def array(shape, number, content):
        return forging.field(1, forging.datum(shape, forging.field(number, content)))

    step = forging.data(
        {
            "numbers": [1.5, 2.5],
            "whole": 7,
            "varints": array([2], 4, b"\x81\x01\x05"),
            "unpacked": forging.field(1, forging.datum([2], b"\x18\x81\x01\x18\x05")),
            "text": array([-438], 8, b"abc"),
            "mixed": [1, None],
            "unwanted": 2.5,
        }
    )
    outcomes = set()
    for place, bit in itertools.product(range(len(step)), (1, 2, 8, 128)):
        changed = step[:place] + bytes([step[place] ^ bit]) + step[place + 1 :]
        try:
            alone = columns_of([changed])
        except _MalformedError:
            outcomes.add("refused")
            with pytest.raises(_MalformedError):
                columns_of([step, changed])
        else:
            outcomes.add("decoded")
            assert {(path, 0): value for (path, row), value in columns_of([step, changed]).items() if row} == alone
    assert outcomes == {"refused", "decoded"}
