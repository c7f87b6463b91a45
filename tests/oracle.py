"""Holds output against what was handed to the logger, step by step. It shares no code with the package."""

import base64
import functools
import json
import math
import re

import numpy as np
from recording import logged_values

ACTION_FIELDS = ("action", "reward", "discount")
_OF_NUMPY = np.ndarray, np.generic


@functools.lru_cache(maxsize=1)
def expected(log):
    """The episodes on disk: a killed writer leaves only the first of what it was given."""
    logged = logged_values.load(log.with_name(f"{log.name}.expected.json.gz"))
    episodes, metadata = logged["episodes"], logged["episode_metadata"]
    if log.name == "killed_before_index":
        return [*episodes[:10], episodes[10][:5]], [None] * 11
    if log.name == "killed_after_flush":
        return episodes, [*metadata[:2], None]
    return episodes, metadata


def ending(steps):
    step_type, _, discount, _ = steps[-1][0]
    return "unfinished" if step_type != 2 else "truncated" if np.any(discount) else "terminated"


def total_reward(steps):
    return sum(float(np.sum(step[0][1])) for step in steps[1:])


def logged_rows(steps):
    return [
        {"step_type": kind, "reward": reward, "discount": discount, "observation": seen}
        | {"action": action, "custom_data": custom}
        for (kind, reward, discount, seen), action, custom in steps
    ]


def rlds_rows(steps):
    """The final row lacks the three moves; `assert_rows` checks that the output has zeros there."""
    rows = logged_rows(steps)
    return [
        {"observation": row["observation"], "custom_data": row["custom_data"]}
        | {name: rows[t + 1][name] for name in ACTION_FIELDS if t + 1 < len(rows)}
        | {"is_first": t == 0, "is_last": t + 1 == len(rows)}
        | {"is_terminal": t + 1 == len(rows) and ending(steps) == "terminated"}
        for t, row in enumerate(rows)
    ]


def exact(value):
    """A form in which equal means the same value: NaN equals NaN, -0.0 is not 0.0, and no int is rounded.

    As in the output, a key or last position that holds None is the same as one that is absent.
    """
    if type(value) is float:
        return int(value) if value.is_integer() and (value or math.copysign(1, value) > 0) else repr(value)
    if value is None or type(value) in (int, str, bytes):
        return value
    if type(value) is bool:
        return int(value)
    if isinstance(value, _OF_NUMPY):
        return value.tolist() if value.dtype.kind in "iu" else exact(value.tolist())
    if type(value).__name__ == "JsonText":
        return exact(json.loads(value))
    if isinstance(value, dict):
        if value.keys() == {"base64"}:
            return base64.b64decode(value["base64"])
        pairs = [[str(key), kept] for key, item in value.items() if (kept := exact(item)) is not None]
        return {"pairs": sorted(pairs, key=repr)} if pairs else None
    if isinstance(value, list | tuple):
        if value and set(map(type, value)) == {int}:
            return list(value)
        items = list(map(exact, value))
        while items and items[-1] is None:
            items.pop()
        return items if items or not value else None
    return value


def flat(value, json_names=(), path=()):
    name = "/".join(map(str, path))
    if isinstance(value, dict | tuple) and name not in json_names:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [leaf for key, item in items for leaf in flat(item, json_names, (*path, key))]
    return [] if value is None else [(name, value)]


def is_blank(value):
    if isinstance(value, dict):
        return is_blank([item for _, item in value["pairs"]])
    return all(map(is_blank, value)) if isinstance(value, list) else value in (0, "", b"", None)


@functools.cache
def without_number(name):
    return re.sub(r"~\d+$", "", name)


def assert_rows(actual, wanted, json_names=()):
    """`actual` has a list of (name, value) for each row, with JSON already parsed."""
    assert len(actual) == len(wanted)
    for found, row in zip(actual, wanted):
        found = [(without_number(name), kept) for name, value in found if (kept := exact(value)) is not None]
        if row.get("is_last"):
            moves = [item for item in found if item[0].split("/")[0] in ACTION_FIELDS]
            assert all(is_blank(value) for _, value in moves)
            found = [item for item in found if item not in moves]
        logged = [(name, kept) for name, value in flat(row, json_names) if (kept := exact(value)) is not None]
        is_plain = len(dict(found)) == len(found) == len(logged) and dict(found) == dict(logged)
        assert is_plain or sorted(found, key=repr) == sorted(logged, key=repr)


def episode_rows(episode):
    leaves = flat(episode.steps)
    json_names = {name for name, column in leaves if any(type(v).__name__ == "JsonText" for v in column.flat)}
    return [[(name, column[t]) for name, column in leaves] for t in range(episode.num_steps)], json_names


def assert_episodes(episodes, log, alignment="rlds"):
    wanted, metadata = expected(log)
    assert len(episodes) == len(wanted)
    for index, (episode, steps) in enumerate(zip(episodes, wanted)):
        rows, json_names = episode_rows(episode)
        assert_rows(rows, rlds_rows(steps) if alignment == "rlds" else logged_rows(steps), json_names)
        assert (episode.index, episode.num_steps, episode.ending) == (index, len(steps), ending(steps))
        assert exact(episode.metadata) == exact(metadata[index])
        assert math.isclose(episode.total_reward, total_reward(steps), abs_tol=1e-9)


def table_rows(table):
    columns, json_names = {}, set()
    for field, column in zip(table.schema, table.columns):
        values, about = column.to_pylist(), field.metadata or {}
        if b"dtype" in about:
            dtype, shape = about[b"dtype"].decode(), json.loads(about[b"shape"])
            values = [value and np.frombuffer(value, dtype).reshape(shape) for value in values]
        elif about.get(b"encoding") == b"json":
            json_names.add(field.name)
            values = [value and json.loads(value) for value in values]
        columns[field.name] = values
    return [list(zip(columns, row)) for row in zip(*columns.values())], json_names


def assert_tables(data, episodes, log, alignment="rlds"):
    wanted, metadata = expected(log)
    make_rows = rlds_rows if alignment == "rlds" else logged_rows
    rows = [
        row | {"episode_index": index, "step_index": t}
        for index, steps in enumerate(wanted)
        for t, row in enumerate(make_rows(steps))
    ]
    found, json_names = table_rows(data)
    assert_rows(found, rows, json_names)
    facts = [
        {"episode_index": index, "num_steps": len(steps), "ending": ending(steps), "metadata": metadata[index]}
        | {"final_step": "filler" if alignment == "rlds" else "action", "first_step": -1}
        for index, steps in enumerate(wanted)
    ]
    found, json_names = table_rows(episodes.drop_columns(["episode_id", "source", "total_reward", "key"]))
    assert_rows(found, facts, json_names)
    assert all(re.fullmatch("k[0-9a-f]{16}", key) for key in episodes["key"].to_pylist())
    np.testing.assert_allclose(episodes["total_reward"], list(map(total_reward, wanted)), atol=1e-9)
