"""The user's function, as it travels to workers and is called there."""

import contextlib
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from beam_envlog._model._block import Block
from beam_envlog._model._episode import Episode, block_of
from beam_envlog._system import _files
from beam_envlog.errors import DamageError, JobError, UsageError
from beam_envlog.operations._editing._mapping import described_files
from beam_envlog.operations._user_code import UserFunction, describe_function, name_of_function, reference_of

ReaderArgument = str | Callable[[Path], Episode | None]


class ReaderFunction:
    def __init__(self, given: ReaderArgument, depends: Sequence[str] = ()) -> None:
        if not (isinstance(given, str) or callable(given)):
            raise UsageError(f"`reader=` is a function from a path to an Episode, or 'module:function', not {given!r}.")
        self._function: Any = UserFunction(given, "--reader") if isinstance(given, str) else given
        self.name, self._depends = name_of_function(self._function), depends

    def __getstate__(self) -> tuple[str, bytes]:
        import cloudpickle  # Unlike pickle, it takes a lambda, and a function of a script or a notebook.

        return self.name, cloudpickle.dumps((self._function, self._depends))

    def __setstate__(self, state: tuple[str, bytes]) -> None:
        import cloudpickle

        self.name, (self._function, self._depends) = state[0], cloudpickle.loads(state[1])

    def as_json(self) -> dict[str, Any]:
        """For a manifest's recipe. Its name is left out, as that may be typed in several ways."""
        described = describe_function(self._function)
        reader = {"sha256": described["sha256"], "state": described["state"], "value": reference_of(self._function)}
        return {"reader": reader} | ({"depends": described_files(self._depends)} if self._depends else {})

    def read(self, location: str) -> Block | None:
        function = self._function.loaded() if isinstance(self._function, UserFunction) else self._function
        with _local(location) as path:
            try:
                episode = function(path)
            except (Exception, SystemExit) as error:
                frames = traceback.extract_tb(error.__traceback__)
                own = [frame for frame in frames[1:] if frame.filename == frames[1].filename]
                place = f" at line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
                cause = f"{type(error).__name__}{place}: {str(error).rstrip('.')}"
                raise DamageError(f"{_files.shown(location)}: the reader {self.name} raised {cause}") from None
        if episode is not None and not isinstance(episode, Episode):
            raise JobError(
                f"{_files.shown(location)}: the reader {self.name} gave {type(episode).__name__}. Return an Episode, "
                "as Episode.from_rollout(...) does, or None to pass over the path."
            )
        return None if episode is None else block_of(episode)


@contextlib.contextmanager
def _local(location: str) -> Iterator[Path]:
    """What lies on a store is copied first, under its own name and that of its folder."""
    if _files.store_of(location).opens_by_path:
        yield Path(location)
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, _files.basename(_files.parent(location)), _files.basename(location))

        def fetch(path: str) -> None:
            if (target := (copy / path).resolve()).is_relative_to(copy.resolve()):  # A key on a store may hold "..".
                target.parent.mkdir(parents=True, exist_ok=True)
                with _files.open_for_reading(_files.join(location, path)) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file, _files.store_of(location).read_ahead_bytes)

        _files.in_parallel(fetch, _files.list_files(location) or [""])
        yield copy
