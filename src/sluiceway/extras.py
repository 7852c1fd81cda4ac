"""The optional parts of the package, and what to say when one is not installed."""

import re
import shlex
from importlib.metadata import requires
from importlib.util import find_spec

from sluiceway.errors import ConfigError

LIBRARIES = {
    "aws": ("botocore",),
    "azure": ("azure.identity",),
    "google": ("google.auth", "requests"),
    "server": ("starlette", "uvicorn", "httptools"),
    "tables": ("pyarrow", "openpyxl"),
}


def require_extra(extra: str, needed_by: str = "This") -> None:
    if not all(map(_is_installed, LIBRARIES[extra])):
        raise ConfigError(f"{needed_by} needs {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """Name an extra, and the command that installs its libraries.

    The command does not name Sluiceway, since a package of that name on an index is not ours.
    """
    listed = (each.partition(";") for each in requires("sluiceway") or ())
    wanted = [name.strip() for name, _, marker in listed if extra in re.findall(r"\w+", marker)]
    return f"the `{extra}` extra: pip install {shlex.join(wanted)}"


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # The package that would hold it is missing too.
        return False
