"""Stops a job at each file operation of its publishing in turn, and checks what a reader and the next run then get.

python stopping.py SCRATCH OUTPUT_ROOT FORMAT first|overwrite|append|update [STRIDE]

Each attempt is a fork of this process, which itself opens no store. It prints the kinds of result that readers got.
With a stride, it stops only at the first operation and at a seeded one of every so many.
"""

import gc
import itertools
import json
import os
import random
import shutil
import sys
import traceback
from pathlib import Path

from beam_envlog import Error, open_episodes, write_episodes
from beam_envlog._system import _files
from beam_envlog._write import _publishing

LOG = Path(__file__).parents[1] / "data" / "recorded" / "envlogger-1.2" / "many_shards"
OPERATIONS = ("write", "create", "close_durably", "move", "delete", "delete_tree", "delete_if_empty", "sync_folder")
scratch, root, to, mode, stride = [*sys.argv[1:], "1"][:5]
os.fsync = lambda descriptor: None  # what a killed process wrote is still there
options = {"format": to, "num_shards": 2, **({} if mode == "first" else {mode.replace("update", "append"): True})}
CACHES = {} if mode == "first" else {"dataset_statistics_1.json": b"[1]", "meta/relative_stats.json": b"[2]"}


def in_fork(function, *arguments):
    if not (child := os.fork()):
        try:
            os._exit(function(*arguments) or 0)
        except BaseException:
            traceback.print_exc()
            os._exit(99)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 99
    return status


def opened(source):
    """An update adds episodes, and also removes one, restores one and relabels one."""
    if mode != "update":
        return open_episodes(source)
    return open_episodes(source).apply(exclude_ids=f"{source}.txt").apply(label=f"{source}.csv")


def contents(episodes):
    return (
        sorted((own.replace(index=0) for own in episodes), key=lambda own: own.id) if mode == "update" else [*episodes]
    )


def write(source, output):
    write_episodes(opened(source), output, **options)


def write_earlier(output):
    write(old, output)
    for path, content in CACHES.items():
        _files.write(_files.join(output, path), content)


def write_until(count, kills, output):
    """Returns 0 if the job had fewer operations."""
    numbers, publish = itertools.count(), _publishing.publish

    def stopping(function):
        def call(*arguments):
            if next(numbers) == count:
                os.kill(os.getpid(), 9) if kills else None
                raise OSError(5, "Input/output error")
            return function(*arguments)

        return call

    def armed(*arguments):
        for name in OPERATIONS:
            setattr(_files, name, stopping(getattr(_files, name)))
        publish(*arguments)

    _publishing.publish = armed
    try:
        write(new, output)
    except OSError:
        return 1


def look(output):
    try:
        found = contents(open_episodes(output))
    except Error as error:
        assert any(text in str(error) for text in ("has not finished", "no such folder", "found no files")), error
        return 1
    is_new = [contents(opened(old)), contents(opened(new))].index(found)
    assert {path: _files.read(_files.join(output, "stale" * is_new, path)) for path in CACHES} == CACHES
    return 2 + is_new


def finish(output):
    write_episodes(opened(new), output, **options, resume=True)
    assert look(output) == 3
    manifest = json.loads(_files.read(_files.join(output, "manifest.json")))
    listed = {"manifest.json", *(file["path"] for file in manifest["files"])}
    assert set(_files.list_files(output)) == listed | {f"stale/{path}" for path in CACHES}


old, new, seen = Path(scratch, "old"), Path(scratch, "new"), set()
for copy, count in ((old, 2), (new, 4)):
    for shard in sorted(LOG.glob("2*"))[:count]:
        shutil.copytree(shard, copy / shard.name)
ids = [episode.id for episode in open_episodes(old)]
for number, source in enumerate((old, new)):
    source.with_suffix(".txt").write_text(ids[number])
    source.with_suffix(".csv").write_text(f"episode_id,note\n{ids[2]},{source.name}\n")
for source in (old, new)[: 2 - (mode == "first")]:  # This loads all that each fork would otherwise load again.
    write(source, Path(scratch, "rehearsal"))
contents(open_episodes(Path(scratch, "rehearsal")))
gc.freeze()
gc.disable()  # A collection in a fork would copy most of its pages.
for kills, offset in zip((False, True), random.Random(to + mode).sample(range(max(2, int(stride))), 2)):
    for count in (count for count in itertools.count() if not count or (count - offset) % int(stride) == 0):
        output = _files.join(root, f"{kills}-{count}", "out")
        if mode != "first" and "://" in root:
            in_fork(write_earlier, output)
        elif mode != "first":
            if not os.path.exists(earlier := os.path.join(root, "earlier", "out")):
                in_fork(write_earlier, earlier)
            shutil.copytree(earlier, output)
        stopped = in_fork(write_until, count, kills, output)
        seen.add(["refusal", "old", "new"][in_fork(look, output) - 1])
        in_fork(finish, output)
        if not stopped:
            break
print(json.dumps(sorted(seen)))
