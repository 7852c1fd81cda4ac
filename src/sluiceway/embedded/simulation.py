"""`--simulate`: the user's routes, limits and prices, with nothing real behind them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path

from pydantic import SecretStr

from sluiceway.config import Settings
from sluiceway.config.sections import Price, ProviderSettings
from sluiceway.errors import ConfigError
from sluiceway.money.prices import DEFAULT_TIER
from sluiceway.money.pricing import price_list
from sluiceway.schemas import Json
from sluiceway.sql.database import Database

MODEL = "simulated"
LATENCY_S = 0.2
EXAMPLE_PRICE = Price(input=Decimal("0.10"), output=Decimal("0.50"))


def detached_settings(given: Settings | None = None) -> Settings:
    """The settings with no address of a store or for alerts, and example providers if none."""
    unset: Json = dict.fromkeys(("redis_url", "database_url", "alerts_url", "replay"))
    settings = given or Settings(**unset)
    example = ProviderSettings(kind="openai", model=MODEL, price=EXAMPLE_PRICE)
    examples = {MODEL: example, "vectors": example.model_copy(update={"api": "embeddings"})}
    return settings.model_copy(update=unset | {"providers": settings.providers or examples})


@contextmanager
def simulated(settings: Settings, folder: Path) -> Iterator[Settings]:
    from sluiceway.testing.simulator import Simulator

    database_url = f"sqlite:///{folder / 'simulated.db'}"
    with closing(Database(database_url)) as db:
        db.migrate()
    with Simulator(latency=LATENCY_S, keep_bodies=False) as simulator:
        providers = {
            name: each if each.kind == "offline" else _pointed_at(simulator.url, name, each)
            for name, each in settings.providers.items()
        }
        hurried = settings.batches.model_copy(update={"linger": 1, "poll": 0.5})
        changes = {"providers": providers, "database_url": database_url, "batches": hurried}
        yield settings.model_copy(update=changes)


def _pointed_at(url: str, name: str, provider: ProviderSettings) -> ProviderSettings:
    address = {
        "base_url": url,
        "api_key": SecretStr("sk-any-key"),
        "credential": None,
        "headers": {},
    }
    model = {"model": MODEL, "price": _price(name, provider)}
    return provider.model_copy(update=address | model)


def _price(name: str, provider: ProviderSettings) -> Price | str:
    """Written out, since a look-up goes by the model and the address."""
    if provider.price:
        return provider.price
    try:
        prices = price_list(name, provider)
    except ConfigError:
        return EXAMPLE_PRICE
    rates = prices.tiers[DEFAULT_TIER][0].rates
    return Price.model_validate(rates | {"per_1000_calls": prices.per_1000_calls})
