"""Plans the reading of a Parquet or RLDS dataset."""

import uuid
from collections.abc import Sequence

from beam_envlog._formats._manifest import MANIFEST, is_manifest, read_checked_manifest
from beam_envlog._formats._segment import Segment, Source
from beam_envlog._system import _files
from beam_envlog.errors import DamageError


def plan_dataset(folder: str) -> tuple[Source, Sequence[Segment]]:
    # Imported here, as most runs read logs and need neither.
    from beam_envlog._formats.parquet._reading import plan_parquet
    from beam_envlog._formats.rlds._planning import plan_rlds, read_dataset_metadata

    plan_id = uuid.uuid4().hex
    if not is_manifest(folder):
        return Source(folder, "rlds", read_dataset_metadata(folder)), plan_rlds(folder, None, plan_id)
    manifest = read_checked_manifest(folder)
    sizes = _files.list_files(folder)
    try:
        for file in manifest["files"]:
            if file["path"] not in sizes:
                raise DamageError(
                    f"{_files.shown(_files.join(folder, file['path']))}: missing. Restore it from a copy."
                )
        kind, plan = ("parquet", plan_parquet) if manifest["format"] == "parquet" else ("rlds", plan_rlds)
        return Source(folder, kind, None, {"logs": manifest["logs"]}), plan(folder, manifest, plan_id)
    except (KeyError, TypeError, ValueError) as error:
        name = _files.shown(_files.join(folder, MANIFEST))
        raise DamageError(f"{name}: an entry is missing or wrong ({error}). Restore it from a copy.") from None
