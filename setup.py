"""Builds the compiled core. Everything else is declared in pyproject.toml."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

sources = sorted(Path("beam_envlog").rglob("*.pyx"))
setup(
    ext_modules=cythonize(
        [Extension(".".join(path.with_suffix("").parts), [path.as_posix()]) for path in sources],
        build_dir="build/cython",
        # The parsers work on raw pointers and check every bound themselves.
        compiler_directives={"language_level": 3, "cdivision": True},
    )
)
