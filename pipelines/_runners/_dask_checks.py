"""Checks, before any work, that the machines of a Dask cluster can do their part of a job."""

import contextlib
import importlib.metadata
import importlib.util
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from beam_envlog._formats import _registry
from beam_envlog._formats._manifest import STAGING
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files, _installation
from beam_envlog._system._installation import EXTRAS
from beam_envlog._system._stamps import Stamp
from beam_envlog._write._job import Job
from beam_envlog.errors import UsageError

_MOST_FILES = 8
_SHARE = "Put it on a file system that all of them mount at the same path, or on a store."


class Needs(NamedTuple):
    """`files` has the location of some files with their sizes, and what to call each in a message."""

    software: str
    modules: Sequence[str] = ()
    files: Sequence[tuple[str, int, str]] = ()


def software() -> str:
    return f"{_installation.description()} with Beam {importlib.metadata.version('apache-beam')}"


def needs_of(plans: Sequence[Plan], job: Job | None) -> Needs:
    names = {source.format for plan in plans for source in plan.sources}
    names |= {job.writer.format.name} if job else set()
    modules = {module for format_ in _registry.FORMATS if format_.name in names for module in format_.modules}
    files = []
    for plan in plans:
        parts = list(plan.episodes.by_source().items())
        for source, part in parts[:: -(-len(parts) // _MOST_FILES) or 1]:
            files += [(*_file_of(own), f"the source {source}") for own in part.spans[0].segment.stamps[:1]]
    return Needs(software(), sorted(filter(importlib.util.find_spec, modules)), files)


def _file_of(stamp: Stamp) -> tuple[str, int]:
    """A location and its size. One file stands for a folder, whose stamp has the size of all of them."""
    if not stamp.is_of_folder:
        return stamp.location, stamp.size
    for folder, files in _files.walk(stamp.location):
        name = max(files, key=files.__getitem__)
        return _files.join(stamp.location, folder, name), files[name].size
    return stamp.location, 0


@contextlib.contextmanager
def with_probe(needs: Needs, job: Job | None) -> Iterator[Needs]:
    """A folder such as /tmp/out may be there on every machine, and still not be shared. A new file shows that."""
    if job is None:
        yield needs
        return
    is_new, probe = not _files.kind(job.folder), _files.join(job.folder, STAGING, f"probe-{uuid.uuid4().hex}")
    _files.write(probe, b"probe")
    try:
        yield needs._replace(files=[*needs.files, (probe, 5, f"the output {_files.shown(job.output)}")])
    finally:
        _files.delete(probe)
        for folder in (_files.parent(probe), *[job.folder] * is_new):
            _files.delete_if_empty(folder)


def problem(needs: Needs) -> str:
    """This runs on the machine that is checked."""
    if (own := software()) != needs.software:
        return f"has {own}, and this machine has {needs.software}. Install the same there."
    for module in needs.modules:
        if not importlib.util.find_spec(module):
            return f"lacks {module}. Install it there: pip install 'beam-envlog[{EXTRAS[module]}]'."
    for location, size, name in needs.files:
        try:
            if _files.size(location) < size:  # A log may have grown.
                return f"has other files under {name}. {_SHARE}"
        except FileNotFoundError:
            return f"does not see {name}. {_SHARE}"
        except OSError as error:
            return f"cannot read {name} ({error.strerror}). Give it the same access as this machine has."
    return ""


def check_scheduler(client: Any) -> None:
    """It unpickles each graph, so it needs the package too."""
    try:
        found = client.run_on_scheduler(problem, Needs(software()))
    except (ImportError, AttributeError) as error:
        found = _lacks_package(error)
    if found:
        raise UsageError(f"The Dask scheduler {found}")


def check_workers(client: Any, needs: Needs, addresses: Sequence[str]) -> None:
    """A worker that has just left is passed over."""
    for address, found in sorted(client.run(problem, needs, workers=list(addresses), on_error="return").items()):
        if found and not isinstance(found, OSError):
            raise UsageError(f"The Dask worker {address} {found if isinstance(found, str) else _lacks_package(found)}")


def _lacks_package(error: BaseException) -> str:
    return f"lacks {software()} ({error}). Install the same there, with the extra dask."
