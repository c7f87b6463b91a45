"""The page as one file that needs no other, with as much of the episodes as fits."""

import hashlib
from typing import Any, NamedTuple

from beam_envlog._analysis.statistics import _presentation, _suspects
from beam_envlog._analysis.statistics._register import Register
from beam_envlog._analysis.viewer import _episodes, _page, _scanning, _summary
from beam_envlog._lists._id_files import FORMULA_START
from beam_envlog._passes import _fitting
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files

_EPISODES_BYTES = 15_000_000


class Commands(NamedTuple):
    convert: str = ""
    remark: str = ""
    view: str = ""
    ticks_file: str = "ticks.csv"


def render(statistics: dict[str, Any], register: Register, plan: Plan, commands: Commands) -> str:
    wanted = _scanning.chosen(register)
    entries = _suspects.entries_of(plan, (origin for origin, _ in wanted))
    rows: list[dict[str, Any]] = []
    data: dict[str, Any] = {}
    keys, scores = _scanning.scores_of(register)
    places = {key: place for place, key in enumerate(keys) if key in wanted}
    for key, block in _scanning.read(_fitting.with_scores_judged(plan), wanted):
        if len(rows) < 2 * len(wanted):  # A user's function can make many of one.
            data[f"episode-{len(rows)}"] = _episodes.details(block, _EPISODES_BYTES // len(wanted), True, wanted[key])
            row = {name: values[0] for name, values in _episodes.table_columns(block).items()}
            row |= {name: values[places[key]] for name, values in scores.items()}
            rows.append(row | {"entry": list(entries[key[0]]), "evidence": wanted[key]})
    coverage = (
        f"All {len(rows):,} are here." * (len(rows) > 1)
        if len(rows) >= statistics["episodes"]
        else f"{len(rows):,} of {statistics['episodes']:,} are here: suspects of each kind, the extremes and a sample. "
        "Only these can be ticked: stats --suspects FILE lists every suspect, and view shows every episode."
    )
    setup = {
        "isServed": False,
        "total": statistics["episodes"],
        "viewCommand": commands.view,
        "ticksFile": commands.ticks_file,
        "formulaStart": FORMULA_START,
        # The browser keeps the ticks under this name, so they are still there in a later report of the same sources.
        "name": hashlib.sha256(repr(list(map(_files.shown, plan.roots))).encode()).hexdigest()[:16],
    }
    texts = {
        "headline": _presentation.headline(statistics),
        "remarks": " ".join([coverage, *_presentation.remarks(statistics)]),
        "command_remark": commands.remark,
        "statistics": _summary.as_html(statistics),
    }
    counts = {kind: own["count"] for kind, own in statistics["suspects"].items()}
    data["rows"] = {"rows": rows, "counts": counts}
    return _page.render(_page.title_of(plan), commands.convert, setup, data, texts)
