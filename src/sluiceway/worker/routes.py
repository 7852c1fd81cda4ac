"""The configured providers, ready to call, and the order in which a route tries them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from sluiceway.calls.call import Call
from sluiceway.calls.caps import CapRange, Caps
from sluiceway.calls.recovery import NEW, RetryState
from sluiceway.config import Settings
from sluiceway.config.file import require_set
from sluiceway.config.sections import Pool, ProviderSettings
from sluiceway.errors import ConfigError
from sluiceway.money.prices import PriceList
from sluiceway.money.pricing import CurrentPrices, price_list
from sluiceway.providers.base import Provider
from sluiceway.providers.batches import BatchApi
from sluiceway.providers.http.provider import HttpProvider
from sluiceway.providers.registry import check_provider
from sluiceway.queue.fleet import ProviderProfile
from sluiceway.queue.job import ClaimedJob
from sluiceway.requests.kinds import kind_of
from sluiceway.schemas import Json, Request

# What the dispatcher and `status` need to know of a provider that they may not have themselves.
SHARED_SETTINGS = {
    *("kind", "rpm", "tpm", "input_tpm", "output_tpm", "tpm_counts", "burst", "max_concurrency"),
    *("max_output_tokens", "reasoning_allowance", "max_outage", "timeout", "batch", "vendor"),
}

OpenProvider = Callable[[str, ProviderSettings], Provider]


def require_providers(settings: Settings) -> None:
    """Refuse settings with which a worker could answer nothing."""
    if not settings.providers and not settings.replay:
        raise ConfigError(
            "No model is set. Set SLUICEWAY_MODEL=openai:NAME with OPENAI_API_KEY, or "
            "SLUICEWAY_MODEL=anthropic:NAME with ANTHROPIC_API_KEY, or "
            "SLUICEWAY_MODEL=compatible:NAME with SLUICEWAY_BASE_URL, or SLUICEWAY_MODEL=offline, "
            "or write [providers] in sluiceway.toml. With no key, start `sluiceway simulate` and "
            "export what it prints."
        )
    require_set("alerts_url", settings.alerts_url)
    for name, provider in settings.providers.items():
        check_provider(name, provider)
        price_list(name, provider)


@dataclass(frozen=True)
class Model:
    """One configured provider, with its client and its prices."""

    name: str
    settings: ProviderSettings
    provider: Provider
    get_prices: Callable[[], PriceList]
    caps: Caps

    @cached_property
    def batches(self) -> BatchApi | None:
        return self.provider.batches if isinstance(self.provider, HttpProvider) else None

    @property
    def prices(self) -> PriceList:
        return self.get_prices()

    @property
    def profile(self) -> ProviderProfile:
        limits = self.settings.model_dump(include=SHARED_SETTINGS)
        return ProviderProfile(limits=limits, key_id=self.settings.key_id, is_free=self.prices.free)

    def cap_range(self, job: ClaimedJob) -> CapRange:
        return self.caps.range(job.request, job.retry_state, job.input_estimate)

    def call(
        self, request: Request, messages: list[Json], state: RetryState = NEW, cap: int = 0
    ) -> Call:
        """Build a job's next call, with the `cap` that was chosen for it, if one was."""
        call = kind_of(request).call(request, messages, state, self.settings)
        return replace(call, max_tokens=cap) if cap else call


@dataclass(frozen=True)
class Route:
    """The pools that a job tries, in order. A pool's providers count as one step."""

    pools: list[Pool]
    offline: list[Model]  # Fallbacks, wherever the route names them.
    params: list[Json]  # Each provider's own.
    identity: list[object]  # What, if changed, makes cached answers wrong.


class Routes:
    """The models and routes of one set of settings.

    An `earlier` model whose settings are the same is kept, with its connections and what it has
    learned.
    """

    def __init__(
        self, settings: Settings, open_provider: OpenProvider, earlier: Iterable[Model] = ()
    ) -> None:
        kept = {m.name: m for m in earlier if m.settings == settings.providers.get(m.name)}
        self.models = {
            name: kept.get(name) or _open_model(name, each, open_provider)
            for name, each in settings.providers.items()
        }
        self.pools_by_name = {
            name: pools for name in settings.route_names() if (pools := settings.route(name))
        }
        self._routes = {name: self._route(pools) for name, pools in self.pools_by_name.items()}

    def get(self, name: str) -> Route | None:
        return self._routes.get(name)

    def _route(self, pools: list[Pool]) -> Route:
        named = [self.models[name] for pool in pools for name in pool]
        offline = [model for model in named if model.settings.kind == "offline"]
        called = [tuple(n for n in pool if self.models[n] not in offline) for pool in pools]
        parts = {"model", "base_url", "params", "max_output_tokens"}
        identity: list[object] = [model.settings.model_dump(include=parts) for model in named]
        return Route(
            list(filter(None, called)), offline, [m.settings.params for m in named], identity
        )


def _open_model(name: str, settings: ProviderSettings, open_provider: OpenProvider) -> Model:
    provider, prices = open_provider(name, settings), CurrentPrices(name, settings)
    return Model(name, settings, provider, prices.now, Caps(name, settings))
