"""A whole format in one file: a JSON list of episodes, each a dict of lists."""

import json
from dataclasses import dataclass

from beam_envlog._formats._format import Format
from beam_envlog._formats._reader import Found, Reader, Source
from beam_envlog._formats._segment import Segment
from beam_envlog._formats._writer import Writer
from beam_envlog._model._block import stacked
from beam_envlog._model._episode import Episode, block_of, episodes_of
from beam_envlog._system import _files
from beam_envlog._system._flags import Flag, number
from beam_envlog.errors import DamageError

SCALE = Flag("--toy-scale", number("X", float), "What the stored rewards are multiplied by.")
FORMAT = Format("toy", ("*.toy",), "toy_format:ToyReader", "toy_format:ToyWriter", reading_options=(SCALE,))


@dataclass(frozen=True, eq=False, kw_only=True)
class ToyFile(Segment):
    scale: float

    def facts(self, start, stop):
        episodes = json.loads(_files.read(self.location))[start:stop]
        if not all(isinstance(steps, dict) for steps in episodes):
            raise DamageError(f"{self.location}: this is no episode")
        return {"num_steps": [len(steps["reward"]) for steps in episodes]}

    def decode(self, start, stop, options):
        episodes = json.loads(_files.read(self.location))[start:stop]
        scaled = (steps | {"reward": [self.scale * own for own in steps["reward"]]} for steps in episodes)
        return stacked([block_of(Episode(steps)) for steps in scaled])


class ToyReader(Reader):
    def recognise(self, folder, files):
        return [Found(folder)]

    def plan(self, found, planning):
        names = [name for name in sorted(_files.list_files(found.location)) if ToyWriter.claims(name)]
        files = [_files.join(found.location, name) for name in names]
        scale = planning.options.get(SCALE.key, 1)
        segments = [ToyFile.of_file(file, len(json.loads(_files.read(file))), scale=scale) for file in files]
        return Source(found.location, segments)


@dataclass(frozen=True)
class ToyWriter(Writer):
    format = FORMAT

    def open(self, outputs, tables, schema, place):
        return ToyPart(outputs, [])

    def path(self, key, place):
        return f"{place.serial:05d}.toy"

    @staticmethod
    def claims(path):
        return path.endswith(".toy")


@dataclass
class ToyPart:
    outputs: object
    episodes: list

    def write(self, blocks, schema):
        self.episodes += [episode.steps for block in blocks for episode in episodes_of(block)]

    def close(self):
        self.outputs.put("data", json.dumps(self.episodes, default=lambda column: column.tolist()).encode())
