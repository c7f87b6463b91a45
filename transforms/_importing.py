"""Imports Beam, and mends two things that it does to the process around it."""

import importlib
import logging
from typing import Any


def _is_about_something_else(record: logging.LogRecord) -> bool:
    return "apitools not found" not in str(record.msg)


def _import_quietly() -> Any:
    """Beam warns that BigQuery's client is absent, and by that gives the root logger a handler."""
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addFilter(_is_about_something_else)
    root.addHandler(placeholder)
    try:
        return importlib.import_module("apache_beam.pipeline")
    finally:
        root.removeFilter(_is_about_something_else)
        root.removeHandler(placeholder)


def _work_in_notebooks(pipeline: Any) -> None:
    """Under IPython every transform imports Beam's interactive runner, which fails with a pandas that it lacks."""
    if pipeline.is_in_ipython():
        try:
            importlib.import_module("apache_beam.runners.interactive.interactive_environment")
        except Exception:
            pipeline.is_in_ipython = pipeline.alter_label_if_ipython = lambda *_: False


_work_in_notebooks(_import_quietly())
