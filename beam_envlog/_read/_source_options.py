"""Decides with which of its format's options each log or dataset is read, where a recipe gives sources their own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from beam_envlog._formats import _registry
from beam_envlog._formats._format import Format
from beam_envlog._formats._reader import Found, Source
from beam_envlog._system import _files
from beam_envlog._system._globs import covers
from beam_envlog.errors import UsageError

Options = dict[str, Any]


class SourceOptions:
    """`by_pattern` has the options of each path or glob, which is as `_files.shown` gives it."""

    def __init__(self, by_pattern: Mapping[str, Mapping[str, Any]]) -> None:
        self._by_pattern = by_pattern
        self._used: set[tuple[str, str]] = set()

    def planned(
        self,
        format_: Format,
        found: list[Found],
        roots: Sequence[str],
        plan: Callable[[Format, list[Found], Options], list[Source]],
    ) -> list[Source]:
        """Plans those together that have the same options of their own. `roots` are where the sources have led."""
        keys = {flag.key for flag in format_.reading_options}
        if not any(keys & own.keys() for own in self._by_pattern.values()):
            return plan(format_, found, {})
        shown = list(map(_files.shown, roots))
        groups: dict[str, tuple[Options, list[Found]]] = {}
        for one in found:
            own = self._of_whole(_files.shown(one.location), keys, shown)
            groups.setdefault(repr(sorted(own.items())), (own, []))[1].append(one)
        sources: list[Source] = []
        for own, members in groups.values():
            new = plan(format_, members, own)
            # Some formats find single files, and make one dataset of those in a folder.
            if shared := {source.location for source in new} & {source.location for source in sources}:
                raise _mixed(_files.shown(min(shared)))
            sources += new
        return sources

    def _of_whole(self, name: str, keys: set[str], roots: Sequence[str]) -> Options:
        """A pattern may lead to only some files of a dataset, which is still read in one way."""
        places = [root for root in roots if _files.contains(name, root)]
        if not places or any(_files.contains(root, name) for root in roots):
            places.append(name)
        first, *others = (self._of_path(place, keys) for place in places)
        if any(own != first for own in others):
            raise _mixed(name)
        return first

    def _of_path(self, path: str, keys: set[str]) -> Options:
        found: Options = {}
        for pattern, options in self._by_pattern.items():
            for key in keys & options.keys() if covers(pattern, path) else ():
                if found.setdefault(key, options[key]) != options[key]:
                    raise UsageError(f"{path}: two sources of the recipe give it different `{key}=`. List it once.")
                self._used.add((pattern, key))
        return found

    def check_used(self, listed: Sequence[str]) -> list[str]:
        """Raises for an option of a listed source that has had no effect, and gives notes on the other sources."""
        notes = []
        for pattern, options in self._by_pattern.items():
            for key in (key for key in options if (pattern, key) not in self._used):
                if pattern in listed:
                    raise UsageError(
                        f"{pattern}: `{key}=` is for the format {_registry.reading_options()[key][1].name}, and this "
                        "source has another, or is read under another path too. Leave it out, or list the source once."
                    )
                notes.append(f"{pattern}: its `{key}=` is not used, as it is no source now.")
        return notes


def _mixed(name: str) -> UsageError:
    return UsageError(
        f"{name}: its files are one dataset, and the recipe gives them different options for reading. Give them the "
        "same, or move them to separate folders."
    )
