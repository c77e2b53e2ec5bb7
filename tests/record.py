"""Compiling for every target takes longer than all other tests, and depends only on Triton and on a few sources.

`compiled.txt` lists the tests that passed for a digest of those. Any change to them runs the tests again.
"""

import functools
import hashlib
import os
from pathlib import Path

import pytest
import triton
from filelock import FileLock

TESTS = Path(__file__).parent
PACKAGE, RECORD = TESTS.parent / "src/onepass", TESTS / "compiled.txt"
FOLDERS = "runtime", "norm", "activation", "quant", "gemm", "points", "models/blocks/rotary"


def digest(package=PACKAGE):
    files = [path for folder in FOLDERS for path in sorted((package / folder).rglob("*.py"))]
    files = [path for path in files if "cpu" not in str(path.relative_to(package))]
    files += [TESTS / f"{name}.py" for name in ("test_targets", "targets", "kinds", "quicker")]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()[:16]


def once_for_these_sources(test):
    @functools.wraps(test)
    def run(**arguments):
        config, sources = arguments["pytestconfig"], digest()
        line = " ".join([sources, triton.__version__, test.__name__, arguments.get("arch", "sm_90")])
        if line in RECORD.read_text().splitlines() and not config.getoption("--slow"):
            pytest.skip("these sources have passed with this Triton; --slow compiles them again")
        test(**arguments)
        if os.environ.get("ONEPASS_PIN"):
            with FileLock(config.cache.mkdir("record") / "lock"):
                lines = {line, *(old for old in RECORD.read_text().splitlines() if old.startswith(sources))}
                RECORD.write_text("".join(f"{each}\n" for each in sorted(lines)))

    return run
