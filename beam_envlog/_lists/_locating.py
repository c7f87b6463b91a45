"""Finds the episodes that the rows of a list mean: by the end of an id, and by a key under any id."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from beam_envlog._lists._id_files import ListRow
from beam_envlog._model._block import Block
from beam_envlog._model._facts import WHOLE
from beam_envlog._model._identity import with_folders

# It gives the episodes at some places with their keys, but for damaged ones, or None if that would take too long.
KeysAt = Callable[[list[int]], Mapping[int, ListRow] | None]
Located = dict[int, tuple[ListRow, ...]]
_PIECE = re.compile(r"#\d+\Z")
_MOST_TIED = 3  # So many equal episodes are enough to refuse a row that cannot tell them apart.


def piece_of(id: str, episode: str = "") -> str:
    """The end with which an id names one piece, such as #100, or nothing. An `episode`'s own id may end like that
    too.
    """
    if "#" not in id or id.rpartition("/")[2] == episode.rpartition("/")[2]:
        return ""
    return found[0] if (found := _PIECE.search(id)) else ""


def whole_of(id: str, episode: str = "") -> str:
    return id.removesuffix(piece_of(id, episode))


def whole_ids(ids: Iterable[tuple[int, str]]) -> Iterable[tuple[int, str]]:
    """For each row, the ids that its whole episode may have."""
    return ((row, own) for row, id in ids for own in dict.fromkeys((id, whole_of(id))))


def rows_of(block: Block, keys: Iterable[str] | None = None) -> list[ListRow]:
    """Names its episodes as a list does. A piece stands for its whole episode, whose `num_steps` is not known."""
    facts = zip(*map(block.values, ("id", "source", "num_steps", "first_step")), keys or itertools.repeat(""))
    return [ListRow(id, source, (first == WHOLE and steps) or None, key) for id, source, steps, first, key in facts]


class IdIndex:
    """Some rows by their ids."""

    def __init__(self, ids: Iterable[tuple[int, str]]) -> None:
        self._rows: dict[str, list[int]] = {}
        for row, id in ids:
            if id:
                self._rows.setdefault(id, []).append(row)
        self._depths = sorted({id.count("/") + 1 for id in self._rows})

    def naming(self, id: str, source: str) -> Sequence[int]:
        """The rows that have this id, an end of it, or more of the folders above it."""
        if self._depths in ([], [id.count("/") + 1]):
            return self._rows.get(id, ())
        parts = with_folders(id, source)
        ends = ("/".join(parts[-depth:]) for depth in self._depths if depth <= len(parts))
        return [row for end in ends for row in self._rows.get(end, ())]


def locate(
    rows: Mapping[int, ListRow], episodes: Sequence[ListRow], keys_at: KeysAt, may_be_renamed: bool = False
) -> Located:
    """For each of these rows, which have keys, the episodes that it means. Rows that are left open are left out.

    An episode is given by its id and source, and by its key too where those are another's as well. Where a user's code
    `may_be_renamed` them since, one that has no equal is given by its key alone.

    Keys cost decoding. So it tries the episodes with a row's id, then those of its length, and only then the others.
    """
    search, left = _Search(episodes, keys_at), dict(rows)
    named: dict[int, list[int]] = {row: [] for row in rows}
    index = IdIndex(whole_ids((row, entry.id) for row, entry in rows.items()))
    for place, episode in enumerate(episodes):
        for row in index.naming(episode.id, episode.source):
            named[row].append(place)
    found: Located = {}

    def settle(row: int, places: Sequence[int]) -> None:
        key = left.pop(row).key
        is_alone = may_be_renamed and len(search.places.get(key, ())) == 1
        found[row] = (ListRow("", key=key),) if is_alone else tuple(dict.fromkeys(map(search.name_of, places)))

    if not may_be_renamed and search.take(itertools.chain.from_iterable(named.values())):
        for row, entry in rows.items():
            equal = [place for place in named[row] if search.keys.get(place) == entry.key]
            own = [place for place in equal if entry.matches(episodes[place].source, None)]
            if best := own if search.is_read(entry.source) else equal:
                settle(row, search.closest(entry, best))
    lengths = {entry.num_steps for entry in left.values()}
    for is_last in (False, True):
        if is_last and not any(search.is_read(entry.source) for entry in left.values()):
            break
        is_open = is_last or None in lengths
        due = (n for n, own in enumerate(episodes) if is_open or own.num_steps is None or own.num_steps in lengths)
        if not left or not search.take(due):
            return found
        for row, entry in list(left.items()):
            # Of a damaged episode only the id is known.
            damaged = (n for n in named[row] if not search.keys.get(n) and entry.matches(*episodes[n][1:3]))
            if places := search.with_key_of(entry) or [place for place in damaged if place in search.keys]:
                settle(row, places)
    return found if may_be_renamed else found | dict.fromkeys(left, ())


class _Search:
    """The keys that are known so far. An episode's place is its position among all."""

    def __init__(self, episodes: Sequence[ListRow], keys_at: KeysAt) -> None:
        self._episodes, self._keys_at = list(episodes), keys_at
        self._sources = {episode.source for episode in episodes}
        self._namesakes = Counter(episode[:2] for episode in episodes if episode.num_steps)
        self._pools: dict[tuple[str, str], tuple[list[int], dict[str, list[int]]]] = {}
        self.keys: dict[int, str] = {}
        self.places: dict[str, list[int]] = {}
        self.is_read = functools.cache(self._is_read)
        self._add({place: episode.key for place, episode in enumerate(episodes) if episode.key})

    def _is_read(self, source: str) -> bool:
        return any(ListRow("", source).matches(own, None) for own in self._sources)

    def _add(self, keys: Mapping[int, str]) -> None:
        self.keys |= keys
        self._pools.clear()
        for place, key in keys.items():
            self.places.setdefault(key, []).append(place)

    def take(self, places: Iterable[int]) -> bool:
        """Whether it has now asked for the keys at these places."""
        due = sorted({place for place in places if place not in self.keys})
        if (taken := self._keys_at(due) if due else {}) is None:
            return False
        for place in due:  # Before it was read, an episode's id may have been a guess.
            self._episodes[place] = taken.get(place, self._episodes[place])
        self._add({place: self._episodes[place].key for place in due})
        return True

    def name_of(self, place: int) -> ListRow:
        id, source = self._episodes[place][:2]
        return ListRow(id, source, key=self.keys[place] if self._namesakes[id, source] > 1 else "")

    def with_key_of(self, entry: ListRow) -> list[int]:
        """Among equal episodes, the row's source decides, and then its id. Without an id it means all of them."""
        if (entry.key, entry.source) not in self._pools:
            equal, by_end = sorted(self.places.get(entry.key, ())), dict[str, list[int]]()
            equal = [place for place in equal if entry.matches(self._episodes[place].source, None)] or equal
            for place in equal:
                by_end.setdefault(self._episodes[place].id.rpartition("/")[2], []).append(place)
            self._pools[entry.key, entry.source] = equal, by_end
        equal, by_end = self._pools[entry.key, entry.source]
        if not entry.id:
            return equal
        end = entry.id.rpartition("/")[2]
        alike = by_end.get(end) or by_end.get(whole_of(end))
        return self.closest(entry, alike) if alike else self._few(equal)

    def closest(self, entry: ListRow, places: list[int]) -> list[int]:
        """Those whose ids end most like the row's."""
        if len(places) == 1:
            return places

        def likeness(episode: ListRow) -> tuple[bool, int]:
            id = whole_of(entry.id, episode.id)
            pairs = zip(reversed(id.split("/")), reversed(with_folders(episode.id, episode.source)))
            return episode.id == id, len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

        scores = [likeness(self._episodes[place]) for place in places]
        return self._few(itertools.compress(places, map(max(scores).__eq__, scores)))

    def _few(self, places: Iterable[int]) -> list[int]:
        """The pieces of an episode count once."""
        firsts: dict[tuple[str, str], int] = {}
        for place in places:
            firsts.setdefault(self._episodes[place][:2], place)
            if len(firsts) == _MOST_TIED:
                break
        return list(firsts.values())
