"""Other people's Parquet readers open the output as it is, and see the same values."""

import datasets
import duckdb
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image
from support import AS_JSON, KILLED, LOGS, PUBLIC, PUBLIC_COUNTS, convert, expects, recorded, table

from beam_envlog import open_episodes, transforms

pytestmark = expects(KILLED, AS_JSON, "dataset is empty")
SOURCES = LOGS + [PUBLIC / name for name, counts in PUBLIC_COUNTS.items() if counts[0] and PUBLIC.is_dir()]


def load_dataset(folder, cache):
    return datasets.load_dataset("parquet", data_dir=str(folder), cache_dir=str(cache))


def values(rows):
    return oracle.exact(rows.to_pylist() if isinstance(rows, pa.Table) else rows)


@pytest.mark.parametrize("log", SOURCES, ids=lambda log: f"{log.parent.name[-3:]}-{log.name}")
@pytest.mark.parametrize("name", ["data", "episodes"])
def test_every_reader(log, name, out, tmp_path):
    convert(log, out, read={"num_ranges": 2})
    folder, wanted = out / name / "train", values(table(out, name))
    assert values(pl.read_parquet(folder).to_dicts()) == wanted
    assert values(duckdb.read_parquet(f"{folder}/*.parquet").to_arrow_table()) == wanted
    assert values(load_dataset(out / name, tmp_path / "cache")["train"].to_list()) == wanted
    assert pd.read_parquet(folder).shape == table(out, name).shape
    frame = pd.read_parquet(folder, dtype_backend="pyarrow")
    assert values(pa.table({column: pa.array(frame[column].array) for column in frame})) == wanted


def test_datasets_finds_the_splits_and_shows_pictures(out, tmp_path):
    log = recorded("images")
    convert(log, out, transforms.EncodeImages("png"))
    picture = load_dataset(out / "data", tmp_path / "cache")["train"][0]["observation/rgb"]
    assert isinstance(picture, Image.Image)
    assert picture.tobytes() == open_episodes(log)[0].steps["observation"]["rgb"][0].tobytes()
    found = convert(recorded("late_keys"), tmp_path / "split", splits={"train": 0.7, "val": 0.3})["splits"]
    loaded = load_dataset(tmp_path / "split" / "data", tmp_path / "cache")
    assert loaded.num_rows == {"train": found["train"]["steps"], "validation": found["val"]["steps"]}


def test_an_empty_dataset_opens(out):
    convert(recorded("plain"), out, read={"episodes": range(0)})
    folder = out / "data" / "train"
    assert len(pd.read_parquet(folder)) == len(pl.read_parquet(folder)) == len(duckdb.read_parquet(f"{folder}/*")) == 0
