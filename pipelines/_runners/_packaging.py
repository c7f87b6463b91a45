"""Packs the installed package again, for workers that lack it. No source tree and no network are needed."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import io
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

from beam_envlog._formats._registry import FORMATS
from beam_envlog._system._installation import EXTRAS
from beam_envlog._version import __version__

_NAME = f"beam_envlog-{__version__}"
_SOURCES = (".py", ".pyi", ".pyx", ".pxd", ".css", ".js", ".html", ".txt", ".typed")
_BUILD_SYSTEM = """\
[build-system]
requires = ["setuptools>=77", "Cython>=3.1,<4"]
build-backend = "setuptools.build_meta"
"""
_SETUP = """\
from Cython.Build import cythonize
from setuptools import find_packages, setup

setup(
    name="beam-envlog",
    version={version!r},
    packages=find_packages(),
    entry_points={{"console_scripts": ["beam-envlog = beam_envlog.pipelines.cli:main"]}},
    package_data={{"": ["page/*"]}},
    install_requires={requirements!r},
    ext_modules=cythonize("beam_envlog/**/*.pyx", compiler_directives={{"language_level": 3, "cdivision": True}}),
)
"""


def build_package(folder: str, for_arm: bool = False) -> Path:
    """A wheel if what is compiled here runs on a worker, which has this Python's version. Otherwise an sdist."""
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    fits = suffix.endswith("x86_64-linux-gnu.so") and not for_arm
    return build_wheel(Path(folder)) if fits else build_sdist(Path(folder))


def _installed_files(suffixes: tuple[str, ...]) -> dict[str, bytes]:
    files = {}
    # In an editable installation these three are in different folders.
    for package in ("beam_envlog", "beam_envlog.pipelines", "beam_envlog.transforms"):
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*")):
            if path.name.endswith(suffixes):
                files[f"{package.replace('.', '/')}/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    return files


def _requirements() -> list[str]:
    """With the extras for formats that are installed here, which the job may need there."""
    modules = filter(importlib.util.find_spec, {module for format_ in FORMATS for module in format_.modules})
    extras = [f'extra == "{EXTRAS[module]}"' for module in modules]
    lines = (line.partition("; ") for line in importlib.metadata.requires("beam-envlog") or [])
    return [requirement for requirement, _, condition in lines if not condition or condition in extras]


def build_wheel(folder: Path) -> Path:
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    tag = f"{python}-{python}-linux_x86_64"
    files = _installed_files((*_SOURCES, sysconfig.get_config_var("EXT_SUFFIX")))
    needs = "".join(f"Requires-Dist: {line}\n" for line in _requirements())
    info = f"{_NAME}.dist-info"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: beam-envlog\nVersion: {__version__}\n{needs}".encode()
    files[f"{info}/WHEEL"] = (
        f"Wheel-Version: 1.0\nGenerator: beam_envlog\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    )
    digests = {name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode() for name, data in files.items()}
    record = "".join(f"{name},sha256={digests[name].rstrip('=')},{len(data)}\n" for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    path = folder / f"{_NAME}-{tag}.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def build_sdist(folder: Path) -> Path:
    files = _installed_files(_SOURCES)
    files["pyproject.toml"] = _BUILD_SYSTEM.encode()
    files["setup.py"] = _SETUP.format(version=__version__, requirements=_requirements()).encode()
    path = folder / f"{_NAME}.tar.gz"
    with tarfile.open(path, "w:gz") as sdist:
        for name, data in files.items():
            entry = tarfile.TarInfo(f"{_NAME}/{name}")
            entry.size = len(data)
            sdist.addfile(entry, io.BytesIO(data))
    return path
