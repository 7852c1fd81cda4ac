"""What each release stored and offered, and the tests that hold the present code to it.

`make_fixtures.py` and `public.py` also run on the released code, so they use only its public names.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT

COMMITS = {"0.1.0": "371d711", "0.2.0": "615a4a4"}


def fixtures_of(version):
    return Path(__file__).with_name(version)


def check_out(version, folder):
    """Write the released source under `folder`, from this clone's history, and return its path."""
    archive = subprocess.run(
        ["git", "archive", COMMITS[version], "src"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return Path(folder) / "src"


def run_released(source, module, *arguments, **options):
    """Run a module of this package in an interpreter whose `sluiceway` is the one in `source`."""
    command = [sys.executable, "-m", f"{__name__}.{module}", *map(str, arguments)]
    return subprocess.run(command, env=_with_source(os.environ, source), text=True, **options)


@contextmanager
def start_released(source, module, *arguments, env=os.environ, **options):
    """Start any module in such an interpreter, and kill it if it outlives the block."""
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, env=_with_source(env, source), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _with_source(environment, source):
    return environment | {"PYTHONPATH": f"{source}{os.pathsep}{ROOT}"}
