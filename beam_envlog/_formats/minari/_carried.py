"""What the metadata of Minari sources says that holds for a dataset made from them."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from beam_envlog._system import _files

_SPACES = ("observation_space", "action_space")
_MADE_ANEW = ("total_episodes", "total_steps", "dataset_size", "dataset_id", "description", "license", "citation")
_OF_THE_ENVIRONMENT = ("env_spec", "eval_env_spec", "ref_min_score", "ref_max_score", "requirements")
_PEOPLE = ("author", "author_email")


def _stated(logs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """By each source. One of another format says nothing."""
    every = (log["metadata"] if isinstance(log["metadata"], dict) else {} for log in logs)
    return [own if own.keys() & {"minari_version", "dataset_id", *_SPACES} else {} for own in every]


def _has_spaces(stated: Mapping[str, Any], described: Mapping[str, Any]) -> bool:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return all(json.loads(stated[key]) == json.loads(described[key]) for key in _SPACES)
    return False


def entries(described: Mapping[str, Any], logs: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """Those on which all sources agree, with all their authors, and the names of the others.

    An environment belongs only to a dataset with its spaces.
    """
    stated = _stated(logs)
    every = {key: value for own in stated for key, value in own.items() if key not in (*described, *_MADE_ANEW)}
    kept = {key: value for key, value in every.items() if all(key in own and own[key] == value for own in stated)}
    if not all(_has_spaces(own, described) and own.get("env_spec") == kept.get("env_spec") for own in stated):
        kept = {key: value for key, value in kept.items() if key not in _OF_THE_ENVIRONMENT}
    for key in every.keys() & _PEOPLE:
        lists = (own[key] if isinstance(own[key], list) else [own[key]] for own in stated if own.get(key))
        kept[key] = list(dict.fromkeys(str(name) for names in lists for name in names))
    return kept, sorted(every.keys() - kept.keys())


def with_namespace(folder: str, name: str, logs: Sequence[Mapping[str, Any]]) -> str:
    """Among Minari's own datasets, the namespace must be the folder's. Anywhere else it stays the sources'."""
    root = _files.locate(os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets"))
    if folder != root and _files.contains(root, folder):
        namespaces = {_files.relative(folder, root).rpartition("/")[0]}
    else:
        namespaces = {str(own.get("dataset_id") or "").rpartition("/")[0] for own in _stated(logs)}
    return f"{namespaces.pop()}/{name}".lstrip("/") if len(namespaces) == 1 else name
