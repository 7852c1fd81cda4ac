"""Finding and reading the settings file."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from sluiceway.config.strict_json import parse_json
from sluiceway.config.text import decode
from sluiceway.errors import ConfigError
from sluiceway.schemas import Json

DEFAULT_FILE = Path("sluiceway.toml")
REFERENCE = re.compile(r"\$\{(\w+)\}")


def config_path() -> Path | None:
    """Return the settings file that is named, or else the default one if it exists."""
    if named := os.environ.get("SLUICEWAY_CONFIG"):
        return Path(named)
    return DEFAULT_FILE if DEFAULT_FILE.exists() else None


def read_file() -> Json:
    """Parse the settings file and expand its `${NAME}` references. No file means no settings."""
    if not (path := config_path()):
        return {}
    try:
        text = decode(path.read_bytes())
        values = parse_json(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"Cannot read the settings file {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"Cannot read the settings file {path}: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"The settings file {path} must hold one object")
    return {key: _expand(value) for key, value in values.items()}


def require_set(setting: str, value: str | None) -> None:
    """Raise `ConfigError` if the value has an unset `${NAME}`. Call it where the value is used."""
    if value and (reference := REFERENCE.search(value)):
        raise ConfigError(f"{setting} needs the environment variable {reference[1]}: set it")


def _expand(value: Any) -> Any:
    """Expand `${NAME}`. An unset one is kept, so that a web app can load the file without keys."""
    match value:
        case str():
            return REFERENCE.sub(lambda found: os.environ.get(found[1]) or found[0], value)
        case list():
            return [_expand(each) for each in value]
        case dict():
            return {key: _expand(each) for key, each in value.items()}
    return value
