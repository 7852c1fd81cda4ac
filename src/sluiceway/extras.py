"""The optional parts of the package, and what to say when one is not installed."""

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
        raise ConfigError(f'{needed_by} needs an extra: pip install "sluiceway[{extra}]"')


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # The package that would hold it is missing too.
        return False
