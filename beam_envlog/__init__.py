"""Reads trajectory data fast, curates it, and writes it for any trainer.

Importing this package imports neither Beam nor NumPy. The Beam transforms are in `beam_envlog.transforms`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from beam_envlog._version import __version__
from beam_envlog.errors import DamageError, DataWarning, Error, UsageError

if TYPE_CHECKING:
    from beam_envlog._episodes import Episodes, open_episodes
    from beam_envlog._model._episode import Episode
    from beam_envlog._model._groups import DimensionGroup
    from beam_envlog._normalizing._normalizer import Normalizer
    from beam_envlog._training._samples import Samples
    from beam_envlog._write._direct import write_episodes

__all__ = [
    "DamageError",
    "DataWarning",
    "DimensionGroup",
    "Episode",
    "Episodes",
    "Error",
    "Normalizer",
    "Samples",
    "UsageError",
    "__version__",
    "open_episodes",
    "write_episodes",
]

_MODULES = {
    "DimensionGroup": "_model._groups",
    "Episode": "_model._episode",
    "Episodes": "_episodes",
    "Normalizer": "_normalizing._normalizer",
    "Samples": "_training._samples",
    "open_episodes": "_episodes",
    "write_episodes": "_write._direct",
}
_SUBPACKAGES = ("operations", "pipelines", "reader", "transforms")


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line can start its workers, or print its help, at once.
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
