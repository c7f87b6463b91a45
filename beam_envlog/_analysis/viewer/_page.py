"""The page, which is the same whether it is served or a file. Only its own script and style may run."""

import base64
import hashlib
import json
import string
from collections.abc import Mapping
from html import escape
from importlib import resources
from typing import Any

from beam_envlog._analysis.statistics._register import KINDS
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog.operations._scores._registry import SCORES

_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:"
_SCORES = {f"score.{name}": f"{score.meaning} Unit: {score.unit}." for name, score in SCORES.items()}
_SCRIPTS = ("elements", "backends", "marks", "table", "plots", "player", "episode", "main")


def title_of(plan: Plan) -> str:
    return ", ".join(map(_files.basename, plan.roots[:3])) + " and more" * (len(plan.roots) > 3)


def render(
    title: str, command: str, setup: Mapping[str, Any], data: Mapping[str, Any] = {}, texts: Mapping[str, str] = {}
) -> str:
    """`setup` is for the script. A file has `data` and `texts` too, which a server gives as it finds them."""
    folder = resources.files(__package__).joinpath("page")
    page, style = (folder.joinpath(name).read_text("utf-8") for name in ("page.html", "page.css"))
    script = "\n".join(['"use strict";', *(folder.joinpath(f"{name}.js").read_text("utf-8") for name in _SCRIPTS)])
    may_connect = "; connect-src 'self'" * setup["isServed"]
    return string.Template(page).substitute(
        policy=f"{_POLICY}; style-src {_hash(style)}; script-src {_hash(script)}{may_connect}",
        title=escape(title),
        headline=escape(texts.get("headline", "")),
        remarks=escape(texts.get("remarks", "")),
        command=escape(command),
        statistics=texts.get("statistics", ""),
        data="\n".join(
            _data(name, value)
            for name, value in {"setup": {**setup, "kinds": KINDS, "scores": _SCORES}, **data}.items()
        ),
        style=style,
        script=script,
    )


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _data(name: str, value: Any) -> str:
    text = as_json(value).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>'
