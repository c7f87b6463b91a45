"""Coverage-guided fuzzing of the parsers. `.ci/fuzz` builds them with the sanitizers and runs this."""

import sys
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["beam_envlog"]):
    from fuzz import targets


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(targets.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    warnings.simplefilter("ignore")
    atheris.Setup(sys.argv, targets.parse)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
