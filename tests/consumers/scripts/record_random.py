"""Records logs of random structure with the real EnvLogger: OUT FIRST_SEED COUNT."""

import random
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "recording"))
from record_cases import Case, flush_every, record_all

DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"]
KEYS = ["a", "b", "a/b", "", "é", "x.y", "reward", 0, 1, -5]
WRITERS = ["transpose,brotli:6", "transpose,zstd,chunk_size:1k", "snappy,chunk_size:500", "transpose,uncompressed"]


def numbers(rng, dtype, shape):
    if dtype.startswith("float"):
        return np.asarray(rng.choice([0, 0.5, -0.0, np.nan, np.inf, rng.normal()], shape)).astype(dtype)
    limits = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([0, 1, 1, 0, 1, 1, *limits], dtype)[rng.integers(8, size=shape)]


def field(pick, depth=0):
    """A function (rng, episode, step) -> value, of a random kind."""
    kind = pick.choice(
        ["scalar", "array", "ragged", "large", "plain"]
        + ["list", "dict", "dict", "tuple", "optional", "either"] * (depth < 3)
    )
    dtype, count = pick.choice(DTYPES), pick.randint(1, 3)
    if kind == "scalar":
        return lambda rng, e, t: numbers(rng, dtype, ())[()]
    if kind in ("array", "large"):
        shapes = [(), (2,), (2, 1), (1, 2, 2)] if kind == "array" else [(32, 32), (8, 8, 3), (16, 16, 4)]
        shape = pick.choice(shapes)
        return lambda rng, e, t: np.asarray(numbers(rng, dtype, shape))
    if kind == "ragged":
        return lambda rng, e, t: numbers(rng, dtype, [(t % 3,), (1 + e % 2, 2), (1 + t % 2, 1 + e % 2)][count - 1])
    if kind == "plain":
        values = pick.choice(
            [[0, -7, 2**40], [0, 0.25], ["", "é\0", "7"], [b"", b"\xff"], [True, False], [np.array(["a", "bc"])]]
        )
        return lambda rng, e, t: values[rng.integers(len(values))]
    parts = [field(pick, depth + 1) for _ in range(3)]
    if kind == "list":

        def items(rng, e, t):
            values = [parts[0](rng, e, t + i) for i in range(count + (t % 2) * (count == 2))]
            return [value for value in values if type(value) is type(values[0])]  # EnvLogger insists

        return items
    if kind == "dict":
        keys = pick.sample(KEYS, count)
        return lambda rng, e, t: {key: part(rng, e, t) for key, part in zip(keys, parts)}
    if kind == "tuple":
        return lambda rng, e, t: tuple(part(rng, e, t) for part in parts[:count])
    other = parts[1] if kind == "either" else lambda rng, e, t: None
    return lambda rng, e, t: (other if [t % 2, e % 2, e > 3][count - 1] else parts[0])(rng, e, t)


def case(seed):
    pick = random.Random(seed)
    options = {"writer_options": pick.choice(WRITERS), "max_episodes_per_file": pick.choice([1, 3, 1000])}
    metadata = field(pick, 1)
    return Case(
        lengths=[pick.randint(1, 6) for _ in range(7)],
        observation=field(pick),
        action=field(pick, 1),
        custom_data=field(pick),
        metadata=lambda e: metadata(np.random.default_rng(e), e, e),
        ending=lambda e: ["terminal", "time limit", "abandoned"][(e + seed) % 3],
        options=options | flush_every(pick.choice([2, 1000])),
    )


first, count = map(int, sys.argv[2:])
record_all({str(seed): case(seed) for seed in range(first, first + count)}, Path(sys.argv[1]))
