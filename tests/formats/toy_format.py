"""A whole format in one file: a JSON list of episodes, each a dict of lists."""

import json
from dataclasses import dataclass

from beam_envlog._formats._reader import Found, Reader, Source
from beam_envlog._formats._segment import Segment, damage
from beam_envlog._formats._writer import Writer
from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp


@dataclass(frozen=True, eq=False, kw_only=True)
class ToyFile(Segment):
    def group(self, start, stop, first_index, options):
        for number, steps in list(enumerate(json.loads(_files.read(self.location))))[start:stop]:
            index = first_index + number
            if not isinstance(steps, dict):
                raise damage(f"{self.location}: this is no episode", index, index)
            yield block_of(Episode(steps, index=index, id=self.episode_id(number)))


class ToyReader(Reader):
    def recognise(self, folder, files):
        return [Found(folder)]

    def plan(self, found, planning):
        segments = []
        for name, entry in sorted(_files.list_files(found.location).items()):
            if name.endswith(".toy"):
                location = _files.join(found.location, name)
                sizes = {"stored_bytes": entry.size, "decoded_bytes": entry.size}
                count = len(json.loads(_files.read(location)))
                segments.append(
                    ToyFile(location=location, stamps=(Stamp.of(location, entry),), num_episodes=count, **sizes)
                )
        return Source(found.location, segments)


@dataclass(frozen=True)
class ToyWriter(Writer):
    name = "toy"
    needs_place = True

    def open(self, outputs, tables, schema, place):
        return ToyPart(outputs)

    def path(self, key, place):
        return f"{place.serial}.toy"

    @staticmethod
    def claims(path):
        return path.endswith(".toy")


class ToyPart:
    def __init__(self, outputs):
        self.outputs, self.episodes = outputs, []

    def write(self, blocks, schema):
        for episode in (episode for block in blocks for episode in episodes_of(block)):
            self.episodes.append({name: column.tolist() for name, column in episode.steps.items()})

    def close(self):
        self.outputs.put("data", json.dumps(self.episodes).encode())
