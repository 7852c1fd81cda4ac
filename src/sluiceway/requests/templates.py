"""Prompt templates: Jinja2 files, sandboxed, from the first folder that has them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sluiceway.config.text import decode
from sluiceway.errors import InvalidRequest
from sluiceway.requests.bounds import MAX_REQUEST_BYTES

if TYPE_CHECKING:
    from jinja2 import Environment

TOO_LARGE = "it renders to over 20 MB"


class Templates:
    """Renders templates by name. `texts` has those that were given as text and not as files.

    Jinja2 is imported at first use, since many apps never render a template.
    """

    def __init__(self, folders: Sequence[Path], texts: Mapping[str, str] | None = None) -> None:
        self._folders, self._texts = folders, texts or {}

    def render(self, name: str, variables: Mapping[str, Any]) -> str:
        pieces, size = [], 0
        with self._blaming(name):
            for piece in self._jinja.get_template(name).generate(variables):
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_REQUEST_BYTES:
                    raise ValueError(TOO_LARGE)
        return "".join(pieces)

    def variables(self, name: str) -> set[str]:
        from jinja2.meta import find_undeclared_variables

        with self._blaming(name):
            return find_undeclared_variables(self._jinja.parse(self._load(name)[0]))

    def sources(self, name: str) -> dict[str, str]:
        """Return the text of this template and of those that it includes, by their names."""
        from jinja2 import TemplateNotFound
        from jinja2.meta import find_referenced_templates

        found: dict[str, str] = {}
        names = [name]
        with self._blaming(name):
            while names:
                with suppress(TemplateNotFound):  # A template may say `ignore missing`.
                    if (each := names.pop()) not in found:
                        found[each] = self._load(each)[0]
                        referenced = find_referenced_templates(self._jinja.parse(found[each]))
                        names += filter(None, referenced)
        return found

    @cached_property
    def _jinja(self) -> "Environment":
        from jinja2 import FunctionLoader, StrictUndefined
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        loader = FunctionLoader(self._load)
        return ImmutableSandboxedEnvironment(
            loader=loader, undefined=StrictUndefined, finalize=_refuse_bytes
        )

    def _load(self, name: str) -> tuple[str, str | None, Any]:
        if name in self._texts:
            return self._texts[name], None, None
        path = self._find(name)
        changed_at = path.stat().st_mtime_ns
        source = decode(path.read_bytes())

        def is_current() -> bool:  # An override may have been added since.
            return self._find(name) == path and path.stat().st_mtime_ns == changed_at

        return source, str(path), is_current

    def _find(self, name: str) -> Path:
        from jinja2 import TemplateNotFound
        from jinja2.loaders import split_template_path

        parts = split_template_path(name)  # Refuses `..`.
        for folder in self._folders:
            if (path := folder.joinpath(*parts)).is_file():
                return path
        raise TemplateNotFound(name)

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        from jinja2 import TemplateError, TemplateNotFound, TemplateSyntaxError

        try:
            yield
        except TemplateNotFound as error:
            where = ", ".join(map(str, self._folders)) or "any folder: set `templates`"
            raise InvalidRequest(f"template {error.name!r} is not in {where}") from None
        except MemoryError:
            raise InvalidRequest(f"template {name!r}: {TOO_LARGE}") from None
        except TemplateSyntaxError as error:
            raise InvalidRequest(f"template {name!r}, line {error.lineno}: {error}") from None
        except (
            TemplateError,
            ArithmeticError,
            LookupError,
            OSError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise InvalidRequest(f"template {name!r}: {error}") from None


def _refuse_bytes(value: Any) -> Any:
    """Check a value that a template prints. Bytes would be sent, and paid for, as `b'\\xff...'`."""
    if isinstance(value, bytes | bytearray | memoryview):
        raise TypeError("it prints bytes. Decode them, or send a file as a part of `messages`.")
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            _refuse_bytes(each)
    return value
