"""The `Settings` class, which merges the file, the environment and its arguments."""

import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from sluiceway.config.file import read_file, require_set
from sluiceway.config.problems import describe, unknown
from sluiceway.config.sections import (
    AccountSettings,
    BatchSettings,
    BudgetSettings,
    CacheSettings,
    Pool,
    Positive,
    ProviderSettings,
    QueuesSettings,
    ResultsSettings,
    RetrySettings,
    Section,
    ServerSettings,
    WorkerSettings,
)
from sluiceway.errors import ConfigError
from sluiceway.schemas import Json, Name, Request

OFFLINE_TEXT = "The assistant is unavailable right now."


class Settings(BaseSettings):
    """Each instance reads the file and environment again. An argument replaces a whole setting."""

    model_config = SettingsConfigDict(
        env_prefix="SLUICEWAY_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        defer_build=True,
    )

    # URLs hold passwords, so they stay out of `repr`.
    redis_url: str | None = Field(None, repr=False)
    database_url: str | None = Field(None, repr=False)
    alerts_url: str | None = Field(None, repr=False)
    model: str | None = None
    base_url: str | None = Field(None, repr=False)
    embedding_model: str | None = None
    embedding_base_url: str | None = Field(None, repr=False)
    replay: Name | None = None
    templates: Annotated[list[Path], NoDecode] = Field(default_factory=list)
    retention_days: Positive | None = None
    delete_after_days: Positive | None = None
    providers: dict[str, ProviderSettings] = Field(default_factory=dict)
    routes: dict[str, Annotated[list[Pool], Field(min_length=1)]] = Field(default_factory=dict)
    retry: RetrySettings = Field(default_factory=RetrySettings)
    batches: BatchSettings = Field(default_factory=BatchSettings)
    cache: CacheSettings = Field(default_factory=CacheSettings)
    results: ResultsSettings = Field(default_factory=ResultsSettings)
    budget: BudgetSettings = Field(default_factory=BudgetSettings)
    accounts: dict[Name, AccountSettings] = Field(default_factory=dict)
    queues: QueuesSettings = Field(default_factory=QueuesSettings)
    worker: WorkerSettings = Field(default_factory=WorkerSettings)
    server: ServerSettings = Field(default_factory=ServerSettings)

    def __init__(self, **values: Any) -> None:
        _refuse_misspelt_variables()
        try:
            found = _merged(read_file(), EnvSettingsSource(type(self))())
            if "providers" in values or "model" in values:  # Either one replaces both.
                found |= {"providers": {}, "model": None}
            if "providers" in values:
                found |= {"embedding_model": None}
            given = _platform_urls() | found | values
            super().__init__(**_with_embedding_shorthand(_with_shorthand(given)))
        except ValidationError as error:
            raise ConfigError(f"Bad settings. {describe(error, _all_keys(), 'setting')}") from None
        except SettingsError as error:
            raise ConfigError(f"Bad settings in the environment: {error}") from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `__init__` merges the sources. Pydantic's deep merge would add the file's providers to
        # those passed as an argument.
        return (init_settings,)

    def route(self, name: str) -> list[Pool] | None:
        """The pools that a request's `route` goes through, in order."""
        if name in self.routes:
            return self.routes[name]
        if name in self.providers:
            return [(name,)]
        kind = {"default": "chat", "embeddings": "embeddings"}.get(name)
        pools: list[Pool] = [(n,) for n, each in self.providers.items() if each.serves == kind]
        return (pools[:1] if kind == "embeddings" else pools) or None

    def route_names(self) -> list[str]:
        names = dict.fromkeys(("default", "embeddings", *self.routes, *self.providers))
        return [name for name in names if self.route(name)]

    def keeps_texts(self, account: str) -> bool:
        """Whether the account's texts stay once delivered. Naming it does not undo that of "*"."""
        for name in (account, "*"):
            if (own := self.accounts.get(name)) and own.keep_texts is not None:
                return own.keep_texts
        return True

    def wrong_kind(self, request: Request) -> str | None:
        """Say so if the request's route is one for the other kind of job."""
        route = self.route(request.route)
        if route and (serves := self.providers[route[0][0]].serves) != request.kind:
            return f"route: {request.route!r} is for {serves}, not for {request.kind}"
        return None

    @field_validator("templates", mode="before")
    @classmethod
    def _folders(cls, value: Any) -> Any:
        return value.split(os.pathsep) if isinstance(value, str) else value

    @field_validator("redis_url")
    @classmethod
    def _redis_scheme(cls, url: str | None) -> str | None:
        require_set("redis_url", url)
        if url and not url.startswith(("redis://", "rediss://", "sentinel://")):
            raise ValueError("must begin with redis://, rediss:// or sentinel://")
        return url

    @field_validator("database_url")
    @classmethod
    def _database_scheme(cls, url: str | None) -> str | None:
        require_set("database_url", url)
        url = url and re.sub(r"^postgres(ql)?(\+\w+)?://", "postgresql+psycopg://", url)
        if url and not url.startswith(("postgresql+psycopg://", "sqlite:///")):
            raise ValueError("must begin with postgresql:// or sqlite:///")
        return url

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.redis_url and not self.database_url:
            raise ValueError("A Redis is set but no database: set DATABASE_URL or `database_url`")
        if self.alerts_url and not self.alerts_url.startswith(("http://", "https://", "${")):
            raise ValueError("alerts_url: must begin with http:// or https://")
        for name in (*self.providers, *self.routes):
            if not re.fullmatch(r"[\w.:/-]{1,100}", name):
                raise ValueError(f"The name {name!r} may hold only letters, digits and _ . : / -")
        for route, pools in self.routes.items():
            for name in (name for pool in pools for name in pool if name not in self.providers):
                problem = unknown(name, self.providers, f"provider `{name}`")
                raise ValueError(f"routes.{route}: {problem}")
            named = [self.providers[name] for pool in pools for name in pool]
            models = {
                (each.serves, each.model, str(each.params.get("dimensions"))) for each in named
            }
            if len(models) > 1 and any(each.serves == "embeddings" for each in named):
                raise ValueError(
                    f"routes.{route}: an embedding model cannot share a route with another model, "
                    "since their vectors could not be compared"
                )
        return self


def _merged(base: Json, override: Json) -> Json:
    merged = dict(base)
    for key, value in override.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


def _refuse_misspelt_variables() -> None:
    """Raise `ConfigError` for a `SLUICEWAY_*` variable that is nearly a setting's name.

    Other unknown ones are ignored, because Kubernetes sets some, such as SLUICEWAY_DATABASE_PORT.
    """
    fields = Settings.model_fields
    known = {"config", *fields}
    for name, field in fields.items():
        known.update(f"{name}__{key}" for key in getattr(field.annotation, "model_fields", ()))
    for variable in filter(lambda each: each.startswith("SLUICEWAY_"), os.environ):
        name = variable.removeprefix("SLUICEWAY_").lower()
        if name.partition("__")[0] in known or name.endswith("_port"):
            continue
        if close := get_close_matches(name, known, n=1, cutoff=0.8):
            raise ConfigError(
                f"{variable} is not a setting. Did you mean SLUICEWAY_{close[0].upper()}?"
            )


def _platform_urls() -> Json:
    """Read `REDIS_URL` and `DATABASE_URL`, which hosting platforms set."""
    names = ("REDIS_URL", "DATABASE_URL")
    return {name.lower(): os.environ[name] for name in names if os.environ.get(name)}


def _with_shorthand(values: Json) -> Json:
    """Turn `model = "KIND:NAME"` into a provider."""
    if not (shorthand := values.get("model")):
        return values
    if values.get("providers"):
        raise ConfigError("Both SLUICEWAY_MODEL and [providers] name a model: remove one of them")
    kind, _, model = str(shorthand).partition(":")
    provider: Json = {"kind": kind, "model": model, "base_url": values.get("base_url")}
    if kind == "offline":
        provider["default"] = OFFLINE_TEXT
    elif kind not in ("openai", "anthropic", "compatible") or not model:
        raise ConfigError(
            "SLUICEWAY_MODEL must be openai:NAME, anthropic:NAME, compatible:NAME or offline"
        )
    elif kind != "compatible":
        variable = f"{kind.upper()}_API_KEY"
        provider["api_key"] = os.environ.get(variable) or f"${{{variable}}}"
    return values | {"providers": {kind: provider}}


def _with_embedding_shorthand(values: Json) -> Json:
    """Turn `embedding_model = "KIND:NAME"` into one more provider."""
    if not (shorthand := values.get("embedding_model")):
        return values
    kind, _, model = str(shorthand).partition(":")
    if kind not in ("openai", "compatible") or not model:
        raise ConfigError("SLUICEWAY_EMBEDDING_MODEL must be openai:NAME or compatible:NAME")
    providers = values.get("providers") or {}
    if any(
        name == "embeddings" or dict(each).get("api") == "embeddings"
        for name, each in providers.items()
    ):
        raise ConfigError(
            "Both SLUICEWAY_EMBEDDING_MODEL and [providers] name an embedding model: remove one"
        )
    # If the chat model is of another kind, `base_url` is its own, and must not get this one's key.
    is_shared = str(values.get("model") or kind).partition(":")[0] in (kind, "offline")
    url = values.get("embedding_base_url") or (values.get("base_url") if is_shared else None)
    provider = {"kind": kind, "model": model, "api": "embeddings", "base_url": url}
    if kind == "openai":
        provider["api_key"] = os.environ.get("OPENAI_API_KEY") or "${OPENAI_API_KEY}"
    return values | {"providers": providers | {"embeddings": provider}}


def _all_keys() -> set[str]:
    keys, sections = set(Settings.model_fields), [Section]
    while sections:
        keys.update((section := sections.pop()).model_fields)
        sections += section.__subclasses__()
    return keys
