"""Fuzzes one file reader with atheris, which must be installed with pip.

python -m benchmarks.fuzz episodes|weights|checkpoint [SECONDS]

An input that takes over 2 s or 1.5 GB, or raises an error outside EXPECTED_ERRORS, ends the run and is saved.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["qfleet", "tests"]):
    from tests.formats.readers import EXPECTED_ERRORS, FUZZ_TARGETS


def main(name, seconds=600):
    """Fuzz the target `FUZZ_TARGETS[name]` for `seconds`, with its valid samples as the seed corpus."""
    read, samples = FUZZ_TARGETS[name]

    def test_one_input(data):
        with suppress(*EXPECTED_ERRORS):
            read(data)

    corpus = tempfile.mkdtemp(prefix=f"qfleet-fuzz-{name}-")
    for index, sample in enumerate(samples):
        Path(corpus, str(index)).write_bytes(sample)
    limits = "-timeout=2", "-rss_limit_mb=1500", f"-max_total_time={seconds}"
    atheris.Setup(
        [sys.argv[0], corpus, *limits, f"-artifact_prefix={corpus}/", "-print_final_stats=1"], test_one_input
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
