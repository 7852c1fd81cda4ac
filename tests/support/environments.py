"""Virtual environments for other people's programs, so that their pins never constrain ours."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def environment(name: str, requirements: Path) -> Path:
    """The `bin` folder of `.venv-NAME` in the checkout, which is installed when it is outdated."""
    folder, wanted = ROOT / f".venv-{name}", requirements.read_text()
    if not (installed := folder / "installed.txt").exists() or installed.read_text() != wanted:
        print(f"Installing {requirements.name} in {folder.name}", file=sys.stderr)
        try:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            install = [folder / "bin/python", "-m", "pip", "install", "--quiet", "-r", requirements]
            subprocess.run(install, stdout=sys.stderr, check=True)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)  # Half an environment would pass for one.
            raise
        installed.write_text(wanted)
    return folder / "bin"
