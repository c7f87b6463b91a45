"""A glob means the same on the disk, on a store and in a recipe. A listing in memory stands in for the store."""

import pytest
from support import expects

from beam_envlog import Episode, open_episodes
from beam_envlog._system import _files
from beam_envlog._system._globs import covers
from beam_envlog._system.stores._uris import UriStore

FILES = ["a/run1/x.h5", "a/run1/run2/x.h5", "a/._x.h5", "a/y.h5", ".old/run3/x.h5", "b[1]/x.h5", "top.h5"]
MATCHES = {
    "*": ["a", "b[1]", "top.h5"],
    "b*/**": ["b[1]", "b[1]/x.h5"],
    "a/**": ["a", "a/run1", "a/run1/run2", "a/run1/run2/x.h5", "a/run1/x.h5", "a/y.h5"],
    "a/*.h5": ["a/y.h5"],
    "a/.*": ["a/._x.h5"],
    "*/x.h5": ["b[1]/x.h5"],
    "b[1]/*": ["b[1]/x.h5"],
    "?/run[0-9]": ["a/run1"],
    "**/run*": ["a/run1", "a/run1/run2"],
    "**/**/x.h5": ["a/run1/run2/x.h5", "a/run1/x.h5", "b[1]/x.h5"],
    ".old/**/*.h5": [".old/run3/x.h5"],
    "A/RUN*/none": [],
    "absent/**": [],
}


class Listed(UriStore):
    def walk(self, root):
        start = f"{self.path_of(root)}/"
        for path in (f"bucket/{file}" for file in FILES):
            if path.startswith(start):
                folder, _, name = path.removeprefix(start).rpartition("/")
                yield folder, {name: None}


@pytest.mark.parametrize(("pattern", "found"), MATCHES.items())
def test_one_rule(pattern, found, tmp_path):
    for file in FILES:
        _files.write(str(tmp_path / file), b"")
    assert _files.store_of(str(tmp_path)).glob(f"{tmp_path}/{pattern}") == [str(tmp_path / own) for own in found]
    assert Listed().glob(f"s3://bucket/{pattern}?region=a") == [f"s3://bucket/{own}?region=a" for own in found]
    within = {file for file in FILES for own in found if f"{file}/".startswith(f"{own}/")}
    assert {file for file in FILES if covers(f"/data/{pattern}", f"/data/{file}")} == within


def test_links_are_followed_and_a_circle_ends(tmp_path):
    _files.write(str(tmp_path / "real" / "x.h5"), b"")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    (tmp_path / "circle").symlink_to(tmp_path / "circle")
    found = _files.store_of(str(tmp_path)).glob(f"{tmp_path}/**/*.h5")
    assert found == [str(tmp_path / name / "x.h5") for name in ("link", "real")]


@expects("has no steps")
def test_a_reader_gets_every_file_under_two_stars(tmp_path):
    for number, name in enumerate(["a.txt", "b/c.txt"]):
        _files.write(str(tmp_path / name), b"%d" % number)

    def reader(path):
        return Episode({"action": [int(path.read_text())]}) if path.is_file() else None

    assert [own.steps["action"][0] for own in open_episodes(f"{tmp_path}/**", reader=reader)] == [0, 1]
