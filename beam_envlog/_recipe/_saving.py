"""Writes a recipe as the YAML file that means the same."""

import os
from collections.abc import Mapping
from typing import Any

import yaml

from beam_envlog._recipe import _flags, _loading
from beam_envlog._recipe._loading import PATH, SOURCES, STEPS
from beam_envlog._recipe._recipe import Given, Recipe, Request
from beam_envlog._system import _files
from beam_envlog._system._flags import SWITCH
from beam_envlog.errors import UsageError

_OF_ONE_RUN = ("overwrite", "resume", "dry_run", "workers")


class _Dumper(yaml.SafeDumper):
    """Quotes only what a recipe's reader would take for something else, so that numbers look like numbers."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return self.DEFAULT_SCALAR_TAG if kind is yaml.ScalarNode and not tag.endswith(":null") else tag

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def check_place(location: str) -> None:
    """A file that is there already is replaced only if it is a recipe."""
    if _files.kind(location) == "folder":
        raise UsageError(f"{_files.shown(location)}: this is a folder. Name a file, such as recipe.yaml.")
    if _files.kind(location) and _files.size(location) and not _files.is_stream(location):
        try:
            is_recipe = _loading.load(location, may_run_code=True).episodes_read is None  # Loading runs none.
        except UsageError:
            is_recipe = False
        if not is_recipe:
            raise UsageError(f"{_files.shown(location)}: this file is there, and is no recipe. Choose another name.")


def as_yaml(recipe: Recipe, location: str) -> bytes:
    """For a file at `location`, to which its paths are relative."""
    requests = [request for request in recipe.written if isinstance(request, Request)]
    if recipe.episodes_read is not None or len(requests) < len(recipe.written):
        raise UsageError(f"{recipe.file} holds values and not flags, so it cannot be saved. Keep it as the recipe.")
    folder = _files.parent(location)

    def steps_of(only: str | None) -> list[dict[str, Any]]:
        return [_entries(_without_settings(own, recipe), folder) for own in requests if own.only == only]

    sources: list[Any] = []
    for source in map(_files.shown, recipe.sources):
        path = _relative(source, folder)
        own = _entries(recipe.source_options.get(source, {}), folder)
        own |= {STEPS: steps_of(source)} if steps_of(source) else {}
        sources.append({PATH: path, **own} if own else path)
    special = {request.only for request in requests if request.only} | recipe.source_options.keys()
    if unlisted := special - set(map(_files.shown, recipe.sources)):
        kind = "options" if min(unlisted) in recipe.source_options else "steps"
        raise UsageError(f"{recipe.file}: {min(unlisted)} has {kind}, and is not among the sources. Edit that file.")
    settings = _entries({key: own for key, own in recipe.settings.items() if key not in _OF_ONE_RUN}, folder)
    document = {SOURCES: sources, **({STEPS: steps_of(None)} if steps_of(None) else {}), **settings}
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20, encoding="utf-8")


def _without_settings(request: Request, recipe: Recipe) -> dict[str, Given]:
    return {key: own for key, own in request.given.items() if recipe.settings.get(key) is not own}


def _entries(given: Mapping[str, Given], folder: str) -> dict[str, Any]:
    entries, flags = {}, _flags.by_key()
    for key, own in given.items():
        kind = flags[key].kind
        texts = [kind.moved(text, lambda path: _relative(path, folder)) for text in own.texts]
        value = str(own.value).lower() if kind is SWITCH else texts[0] if len(texts) == 1 else texts
        entries[flags[key].name.removeprefix("--")] = value
    return entries


def _relative(path: str, folder: str) -> str:
    """A path that has nothing but the root in common with the folder stays as it is, and so does one on a store."""
    is_near = os.path.isabs(path) and os.path.isabs(folder) and path.split(os.sep)[:2] == folder.split(os.sep)[:2]
    if not is_near:
        return path
    relative = os.path.relpath(path, folder).replace(os.sep, "/")
    return f"./{relative}" if relative.startswith("~") else relative
