"""Builds the compiled core, and nests the three source folders. Everything else is declared in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

FOLDERS = {"beam_envlog": "beam_envlog", "beam_envlog.pipelines": "pipelines", "beam_envlog.transforms": "transforms"}

sources = sorted(Path("beam_envlog").rglob("*.pyx"))
setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{top}.{name}" for top, folder in FOLDERS.items() for name in find_packages(folder))],
    ext_modules=cythonize(
        [Extension(".".join(path.with_suffix("").parts), [path.as_posix()]) for path in sources],
        build_dir="build/cython",
        # The parsers work on raw pointers and check every bound themselves.
        compiler_directives={"language_level": 3, "cdivision": True},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
