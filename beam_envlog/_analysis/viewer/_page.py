"""The page, which is the same whether it is served or a file. Only its own modules and style may run."""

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
_LIBRARIES = {"uPlot.esm.js": "uplot"}


def title_of(plan: Plan) -> str:
    return ", ".join(map(_files.basename, plan.roots[:3])) + " and more" * (len(plan.roots) > 3)


def render(
    title: str, command: str, setup: Mapping[str, Any], data: Mapping[str, Any] = {}, texts: Mapping[str, str] = {}
) -> str:
    """`setup` is for the script. A file has `data` and `texts` too, which a server gives as it finds them."""
    files = {own.name: own for own in resources.files(__package__).joinpath("page").iterdir()}
    style = "".join(files[name].read_text("utf-8") for name in ("uPlot.min.css", "page.css"))
    # A file that needs no other can hold modules only as addresses of data.
    modules = {
        _LIBRARIES.get(name, f"page/{name}"): f"data:text/javascript;base64,{_base64(files[name].read_bytes())}"
        for name in sorted(files)
        if name.endswith(".js")
    }
    stored = {"setup": {**setup, "kinds": KINDS, "scores": _SCORES}, **data}
    values = {name: escape(texts.get(name, "")) for name in ("headline", "remarks", "command_remark")}
    values |= {"title": escape(title), "command": escape(command), "statistics": texts.get("statistics", "")}
    values["data"] = "\n".join(_data(name, value) for name, value in stored.items())
    # No text in the data can hold a digest of itself, so none can pass for a script of ours.
    nonce = hashlib.sha256(repr(values).encode(errors="surrogatepass")).hexdigest()
    of_style = _base64(hashlib.sha256(style.encode()).digest())
    policy = f"{_POLICY}; style-src 'sha256-{of_style}'; script-src 'nonce-{nonce}'"
    return string.Template(files["page.html"].read_text("utf-8")).substitute(
        values,
        policy=policy + "; connect-src 'self'" * setup["isServed"],
        style=style,
        nonce=nonce,
        modules=as_json({"imports": modules}),
    )


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _data(name: str, value: Any) -> str:
    text = as_json(value).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>'
