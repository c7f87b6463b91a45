"""Where the test data is, and ways to run a conversion."""

import json
import os
import subprocess
import sys
from pathlib import Path

import forking
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
RECORDED = DATA / "recorded"
EXAMPLE = ROOT / "examples" / "cartpole"
LOGS = sorted(path for path in RECORDED.glob("*/*") if path.is_dir())
_SINKS = {"parquet": "Parquet", "tfrecord": "TFRecord", "lerobot": "LeRobot", "minari": "Minari", "zarr": "Zarr"}
COMMAND = [sys.executable, "-P", "-m", "beam_envlog.pipelines"]
# With this, the tests marked `thorough` sweep their whole space, and `python` starts from nothing.
IS_THOROUGH = bool(os.environ.get("THOROUGH"))
USES_FORKS = sys.platform == "linux" and not IS_THOROUGH

# Other people's files, which are not part of this project.
PUBLIC = ROOT.parent / "shared" / "logs" / "public"
PUBLIC_COUNTS = {
    "tfds_locomotion/hopper_sac_1M_single_policy_stochastic": (2, 42),
    "tfds_locomotion/humanoid_sac_15M_single_policy_stochastic": (2, 42),
    "archgym/2024_cycles_31_shards": (21, 191),
    "archgym/2023_latency_100": (1, 100),
    "archgym/2023_metadata_only": (0, 0),
    "archgym/2024_latency_zero_bytes": (0, 0),
}
needs_public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public logs are not beside this checkout")


def expects(*patterns):
    """Any other DataWarning fails the test."""
    return pytest.mark.filterwarnings(*(f"ignore:.*{pattern}:beam_envlog.DataWarning" for pattern in patterns))


KILLED, AS_JSON = "the writer was killed", "It is kept as JSON"
_WARNINGS = {"killed_after_flush": KILLED, "killed_before_index": KILLED, "irregular": AS_JSON, "jagged": AS_JSON}


def named_logs(*names):
    """Each with the warning that it gives."""
    return [pytest.param(name, marks=[expects(_WARNINGS[name])] if name in _WARNINGS else []) for name in names]


every_log = pytest.mark.parametrize(
    "log",
    [pytest.param(log, marks=named_logs(log.name)[0].marks, id=f"{log.parent.name[-3:]}-{log.name}") for log in LOGS],
)


def recorded(name):
    return RECORDED / "envlogger-1.2" / name


def rlds(name):
    return DATA / "rlds" / name


def cli(*arguments, status=0, cwd=None, **options):
    """Runs the command in a process of its own. With options for `subprocess`, that starts from nothing.

    A fork has one worker unless `--workers` says otherwise, as two make a small job take six times as long.
    """
    words = list(map(str, arguments))
    if options or sys.platform != "linux":
        result = subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=300, cwd=cwd, **options)
    else:
        result = forking.run(words, cwd, "command with one worker")
    assert result.returncode == status, result.stderr
    return result


def python(*arguments, cwd=None):
    """Runs a script, or -c and code, which must succeed. The package may be imported already."""
    words = list(map(str, arguments))
    if USES_FORKS:
        result = forking.run(words, cwd, "python")
    else:
        result = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=300, cwd=cwd)
    assert result.returncode == 0, (*words, result.stderr[-3000:])
    return result


def pipeline(*flags):
    import apache_beam as beam

    from beam_envlog.pipelines._runners._beam_internals import RememberingOptions

    return beam.Pipeline("FnApiRunner", RememberingOptions(list(flags)))


def convert(source, output, *steps, to="parquet", read=None, flags=(), **options):
    """Runs a Beam pipeline in this process, and returns the manifest."""
    from beam_envlog import transforms

    sink = getattr(transforms, f"WriteEpisodesTo{_SINKS[to]}")
    with pipeline(*flags) as root:
        episodes = root | transforms.ReadEpisodes(source, **(read or {}))
        for step in steps:
            episodes = episodes | step
        episodes | sink(output, **options)
    return manifest(output)


def write(source, output, *steps, to="parquet", read=None, **options):
    """As `convert`, but without Beam where that can be, for tests that are not about pipelines."""
    from beam_envlog import open_episodes, write_episodes
    from beam_envlog._episodes import Episodes
    from beam_envlog._passes import _checking
    from beam_envlog._passes._results import Results

    if "flags" in options or not all(hasattr(step, "_operation") and step._findings is None for step in steps):
        return convert(source, output, *steps, to=to, read=read, **options)
    if isinstance(source, Episodes) or (read or {}).keys() - {"alignment", "fields", "split", "final_step"}:
        from beam_envlog import transforms

        reading = transforms.ReadEpisodes(source, **(read or {}))
        if reading._unordered:
            return convert(source, output, *steps, to=to, read=read, **options)
        plan = reading._plan
    else:
        plan = open_episodes(source, **(read or {})).__plan__()[0]
    for step in steps:
        plan = _checking.extended(plan, [step._operation.replace()])
    write_episodes(Episodes(Results(plan)), output, format=to, **options)
    return manifest(output)


def items(episodes, *options):
    """Of an EpisodeRange, with each block taken apart."""
    from beam_envlog._model._block import Block
    from beam_envlog._model._episode import episodes_of

    return [
        each for item in episodes.read(*options) for each in (episodes_of(item) if isinstance(item, Block) else [item])
    ]


def manifest(output):
    return json.loads((output / "manifest.json").read_text())


def files(output, table="data", split="*"):
    return sorted((output / table).glob(f"{split}/*.parquet"))


def table(output, name="data", split="*"):
    """Fails unless all files share one schema."""
    return pa.concat_tables(pq.ParquetFile(path).read() for path in files(output, name, split))


def rows_by_file(output):
    return {str(path.relative_to(output)): repr(pq.ParquetFile(path).read().to_pydict()) for path in files(output)}


def snapshot(folder):
    found = {}
    for parent, _, names in os.walk(folder):
        inside = Path(parent).relative_to(folder)
        for name in names:
            if os.path.isfile(path := os.path.join(parent, name)):
                with open(path, "rb", buffering=0) as file:
                    found[inside / name] = file.read()
    return found


def flip(path, position, bit=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1 << bit
    path.write_bytes(content)


def shard_file(log, name="steps.riegeli", shard=0):
    return sorted(log.glob(f"*/{name}"))[shard]


def lerobot(name):
    return DATA / "lerobot" / name


def minari(name):
    return DATA / "minari" / name
