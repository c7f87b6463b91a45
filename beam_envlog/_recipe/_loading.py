"""Reads a recipe file. docs/recipes.md describes it."""

import dataclasses
import difflib
import glob
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from yaml import MappingNode, Node, ScalarNode

from beam_envlog._formats import _registry as formats
from beam_envlog._formats._manifest import MANIFEST, is_manifest
from beam_envlog._recipe import _flags, _replay
from beam_envlog._recipe._nodes import Document, KeyAndValue, StepCount, key_of
from beam_envlog._recipe._recipe import Given, Recipe, Request, requests_in
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog._system._flags import SWITCH, Flag
from beam_envlog.errors import UsageError
from beam_envlog.operations import _registry
from beam_envlog.operations._editing._mapping import MapEpisodes

SOURCES, STEPS, PATH = "sources", "steps", "path"
# A folder with one of these is a dataset or a download. A dataset of one file, as D4RL's is, has no folder of its own.
_SIGNS = (
    "*.riegeli",
    "[0-9]*T[0-9]*/steps.riegeli",
    "features.json",
    "dataset_info.json",
    "meta/info.json",
    "meta/episode_ends",
    "replay_buffer.zarr",
    "main_data.hdf5",
    "data/main_data.hdf5",
    "episode_*.hdf5",
    "episode_*.h5",
    "episode_*.npz",
    "[0-9]*T[0-9]*.npz",
    ".cache/huggingface/download",
)
_IN_HUB_CACHE = "datasets--"


def load(path: PathLike, may_run_code: bool = False) -> Recipe:
    """From a recipe file, a manifest, or the folder of a dataset that has one. This runs and imports no code.

    A file that may be anyone's has no say in where the job writes, and names code only if it `may_run_code`.
    """
    location = _files.locate(path)
    if _files.kind(location) == "folder":
        location = _files.join(location, MANIFEST)
    if _files.kind(location) != "file":
        similar = _files.store_of(location).similar(location)
        raise UsageError(f"{_files.shown(location)}: no such file.{f' Did you mean {similar}?' if similar else ''}")
    is_manifest = _replay.is_manifest(location)
    recipe = _replay.load(location) if is_manifest else _Loader(Document(location)).recipe()
    if not (cause := "it is a dataset's manifest" if is_manifest else why_foreign(location)):
        return recipe
    if (code := _code_in(recipe)) and not may_run_code:
        raise UsageError(
            f"{recipe.file}: this would run {', '.join(map(repr, code))}, and may come from anyone, as {cause}. If you "
            "trust that code, add `run_code=True`."
        )
    settings = {key: own for key, own in recipe.settings.items() if key not in _replay.LEFT_TO_THE_USER}
    return dataclasses.replace(recipe, settings=settings)


def _code_in(recipe: Recipe) -> list[str]:
    """The functions that it names."""
    names = [recipe.settings["reader"].value] if "reader" in recipe.settings else []
    for step in (own for own in recipe.written if own.operation_class is MapEpisodes):
        if isinstance(step, Request):
            names += step.given[step.declared.flag.key].texts
        else:
            names.append(_replay.function_of(step))
    return list(dict.fromkeys(map(str, names)))


class _Loader:
    def __init__(self, document: Document) -> None:
        self._document, self._flags, self._settings = document, _flags.by_key(), _flags.settings()
        declared = [own for own, _ in _registry.operation_flags()]
        self._steps = {own.flag.key: own for own in declared}
        self._describing = {own.flag.key for own in declared if own.place[0] == _registry.READING}
        self._step_count = StepCount()

    def recipe(self) -> Recipe:
        document, root = self._document, self._document.root
        if not isinstance(root, MappingNode):
            place = document.place(root) if root else document.name
            raise UsageError(f"{place}: a recipe is a mapping, with keys such as sources, steps and output.")
        entries = document.entries(root)
        self._check_keys(entries, [SOURCES, STEPS, *self._settings], "the top of a recipe")
        sources: dict[str, list[Request]] = {}
        source_options: dict[str, dict[str, Given]] = {}
        for node in document.items(entries[SOURCES].node) if SOURCES in entries else ():
            path, own, options = self._source(node)
            if path in sources and (own or options or sources[path] or path in source_options):
                raise document.error(node, f"{path} is listed twice, and is read once. Give it all its steps at once.")
            sources[path] = own
            if options:
                source_options[path] = options
        shared = self._requests(entries.get(STEPS), None)
        settings = {key: document.given(flag, entries[key]) for key, flag in self._settings.items() if key in entries}
        written = (*(request for own in sources.values() for request in own), *shared)
        return Recipe(tuple(map(_files.locate, sources)), settings, written, document.name, None, source_options)

    def _source(self, node: Node) -> tuple[str, list[Request], dict[str, Given]]:
        document = self._document
        if not isinstance(node, MappingNode):
            return document.located(document.text(node, "A source")), [], {}
        entries = document.entries(node)
        self._check_keys(entries, [PATH, STEPS, *sorted(self._describing), *formats.reading_options()], "a source")
        if PATH not in entries:
            raise document.error(node, "this source has no path. Write it as '- path: raw/bob'.")
        path = document.located(document.text(entries[PATH].node, PATH))
        describing = [self._step({key: entries[key]}, path) for key in entries if key in self._describing]
        requests = [*(request for own in describing for request in own), *self._requests(entries.get(STEPS), path)]
        keys = (key for key in formats.reading_options() if key in entries)
        return path, requests, {key: document.given(self._flags[key], entries[key]) for key in keys}

    def _requests(self, steps: KeyAndValue | None, only: str | None) -> list[Request]:
        requests: list[Request] = []
        for node in self._document.items(steps.node) if steps else ():
            if isinstance(node, MappingNode) and node.value:
                entries = self._document.entries(node)
            else:
                entries = self._lone_key(node)
            requests += self._step(entries, only)
        return requests

    def _lone_key(self, node: Node) -> dict[str, KeyAndValue]:
        """A step without a value may be written without a colon."""
        text = self._document.text(node, "A step")
        name = text.replace(":", " ").split()[0] if text.strip(": ") else text
        if key_of(text) not in self._flags and key_of(name) in self._steps:
            written = f"{name.lstrip('-')}: {text[len(name) :].lstrip(':').strip()}"
            note = " (it has a no-break space)" * ("\xa0" in text)
            raise self._document.error(node, f"a step is a key, a colon, a space and a value{note}: {written}")
        assert isinstance(node, ScalarNode)
        nothing = ScalarNode(node.tag, "", node.start_mark, node.end_mark)
        return {key_of(text): KeyAndValue(key_of(text), node, nothing)}

    def _step(self, entries: Mapping[str, KeyAndValue], only: str | None) -> Iterator[Request]:
        document = self._document
        own = [entry for key, entry in entries.items() if key in self._steps]
        if len(own) > 1:
            names = " and ".join(entry.name.value for entry in own[:2])
            raise document.error(own[1].name, f"{names} are two steps. Start each with a dash of its own.")
        if not own:
            self._check_keys(entries, self._steps, "a step")
        (main,), declared = own, self._steps[own[0].key]
        self._check_keys(entries, [main.key, *(flag.key for flag in declared.companions)], main.name.value)
        given = {key: document.given(self._flags[key], entry) for key, entry in entries.items()}
        self._step_count.add(only, document.place(main.name), len(given[main.key].texts) if declared.each else 1)
        if not (requests := requests_in(given)) and declared.flag.kind is not SWITCH:
            raise document.error(main.name, f"this {main.name.value} is no step. Move it to the top of the recipe.")
        return (dataclasses.replace(own, only=only, written_at=document.place(main.name)) for own in requests)

    def _check_keys(self, entries: Mapping[str, KeyAndValue], valid: Iterable[str], owner: str) -> None:
        valid = list(valid)
        for key, entry in entries.items():
            if key not in valid:
                remedy = self._remedy(key, valid)
                raise self._document.error(entry.name, f"{entry.name.value} is no key of {owner}. {remedy}")

    def _remedy(self, key: str, valid: list[str]) -> str:
        users = [own.flag for own in self._steps.values() if key in (flag.key for flag in own.companions)]
        if key in self._steps:
            return "It is a step: list it under steps, after a dash."
        if key in formats.reading_options():
            return "It says how to read: put it beside a source's path, or at the top of the recipe."
        if key in self._settings or key == SOURCES:
            advice = " To pick episodes of one source, give it a step such as 'where: number < 10'."
            return f"It holds for the whole job: move it to the top of the recipe.{advice * (key == 'episodes')}"
        if users:
            return f"It goes with {' or '.join(map(_spelt, users))}: put it below that, without a dash."
        if key in self._flags:
            return "Give it on the command line."
        spelt = [name.replace("_", "-") for name in valid]
        for names in (spelt, list(map(_spelt, self._flags.values()))):
            for nearest in difflib.get_close_matches(key.replace("_", "-"), names, n=1):
                elsewhere = "" if nearest in spelt else f" {self._remedy(key_of(nearest), valid)}"
                return f"Did you mean {nearest!r}?{elsewhere}"
        return f"The keys are: {', '.join(spelt)}."


def _spelt(flag: Flag) -> str:
    return flag.name.removeprefix("--")


def why_foreign(location: str) -> str | None:
    """A clause that says why the file may be anyone's, or None if it is the user's own."""
    if not _files.store_of(location).opens_by_path:
        return "it is not on this machine"
    for path in dict.fromkeys(map(Path, (location, _files.resolved(location)))):
        if path.name.lower() == MANIFEST:
            return "it is a dataset's manifest"
        if dataset := next(filter(_is_dataset, path.parents), None):
            return f"it lies in the dataset {dataset}"
    return None


def _is_dataset(folder: Path) -> bool:
    if folder.name.startswith(_IN_HUB_CACHE) or any(glob.glob(sign, root_dir=folder) for sign in _SIGNS):
        return True
    try:
        return (folder / MANIFEST).is_file() and is_manifest(str(folder))
    except PermissionError:
        return False
