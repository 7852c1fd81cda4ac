"""What a run would do with one request: which model would take it, and what it would cost."""

from collections import Counter
from dataclasses import dataclass, field, replace

from sluiceway.calls import quota
from sluiceway.calls.call import BucketName, Call, Tokens, Unsupported
from sluiceway.calls.caps import SMALLEST_CAP, largest_cap
from sluiceway.calls.recovery import NEW
from sluiceway.config import Settings
from sluiceway.config.sections import Pool, ProviderSettings
from sluiceway.features.batches.rules import has_time, may_batch
from sluiceway.features.embeddings import KEY_PREFIX
from sluiceway.money.pricing import price_list
from sluiceway.providers.adapter import Adapter
from sluiceway.requests.kinds import kind_of
from sluiceway.runs.store import Billed
from sluiceway.schemas import Json, Request

# The length of an answer, in tokens, where the run has none to go by.
ASSUMED_TEXT, ASSUMED_TYPED = 200, 50
MOST_PLANS = 10_000  # How many are kept in memory at once.
# The fields in which two requests may differ and still share a plan.
ROWS_OWN_FIELDS = dict.fromkeys(("messages", "key", "entity", "metadata"))
PLAIN_MESSAGE = {"role", "content"}
NO_TOKENS = Tokens()


class DryModel:
    """A provider that builds and prices calls as a worker would, and cannot send them."""

    def __init__(self, name: str, settings: ProviderSettings) -> None:
        self.name, self.settings, self.prices = name, settings, price_list(name, settings)
        self._adapter = None if settings.kind == "offline" else Adapter(settings)

    def call(self, request: Request) -> Call:
        """Build the request's call with its largest cap, or raise `Unsupported`."""
        call = kind_of(request).call(request, request.messages, NEW, self.settings)
        if call.unsupported:
            raise Unsupported(call.unsupported)
        call = replace(call, max_tokens=self.cap(request))
        if self._adapter:
            self._adapter.prepare(call)
        self.prices.check(call)
        return call

    def cap(self, request: Request) -> int:
        return largest_cap(request, self.settings)

    def ignored(self, call: Call) -> list[str]:
        return self._adapter.ignored(call) if self._adapter else []

    def tier(self, request: Request) -> str | None:
        tier: str | None = (self.settings.params | request.params).get("service_tier")
        return tier


@dataclass(eq=False)
class Plan:
    """What one request adds to an estimate."""

    sums: Counter[str]  # Counts, tokens and nano-dollars, by the names that the estimate reads.
    likely: Tokens = NO_TOKENS
    surprises: list[str] = field(default_factory=list)  # Each ends a sentence that "5 rows" begins.
    quota: dict[tuple[Pool, BucketName], int] = field(default_factory=dict)
    live_model: DryModel | None = None  # The model that it would go to, unless in a batch.


class Planner:
    """Plans requests, going by the tokens that the run was `billed` for so far, if it has any."""

    def __init__(
        self, settings: Settings, billed: Billed | None, seconds_left: float | None
    ) -> None:
        self._settings, self._billed, self._seconds_left = settings, billed, seconds_left
        self._models = {name: DryModel(name, each) for name, each in settings.providers.items()}
        self._fields: Json = {}  # Those that the requests in `_plans` have in common.
        self._plans: dict[tuple[object, ...], Plan] = {}

    def plan(self, request: Request) -> Plan:
        """Return the request's plan, which it shares with earlier requests that are like it.

        Tokens are estimated from bytes, so two prompts of plain text and of one size cost the same.
        """
        if not (shape := _shape(request.messages)):
            return self._new_plan(request)
        fields = vars(request) | ROWS_OWN_FIELDS
        if fields != self._fields or len(self._plans) > MOST_PLANS:
            self._fields, self._plans = fields, {}
        if not (plan := self._plans.get(shape)):
            plan = self._plans[shape] = self._new_plan(request)
        return plan

    def _new_plan(self, request: Request) -> Plan:
        rows = len(request.texts) if (request.key or "").startswith(KEY_PREFIX) else 1
        pools = {name: pool for pool in self._settings.route(request.route) or () for name in pool}
        calls, refusals = {}, []
        for name in pools:
            try:
                calls[self._models[name]] = self._models[name].call(request)
            except Unsupported as error:
                if not calls:  # Otherwise an earlier model answers, and this one is not tried.
                    refusals.append(f"since {name} cannot take the request: {error}")
        if refusals and not calls:
            outcome = "fail" if request.fallback is None else "get the fallback"
            return Plan(Counter(refused=rows), surprises=[f"would {outcome}, {refusals[0]}"])

        first = next(iter(calls), None)
        cap = 0 if request.texts else first.cap(request) if first else request.max_tokens
        estimated = kind_of(request).estimate(request, request.messages, NEW)
        likely = self._likely_tokens(request, estimated, cap)
        plan = Plan(Counter(rows=rows, calls=1, most_output=cap or 0), likely)
        plan.sums.update(input=likely.input, output=likely.output)
        if not first:  # This process knows no provider.
            return plan
        if refusals:
            plan.surprises.append(f"would go to {first.name}, {refusals[0]}")
        if ignored := ", ".join(f"`{name}`" for name in first.ignored(calls[first])):
            left_out = f"{ignored}, which {first.name} does not take"
            plan.surprises.append(f"would be sent without {left_out}")
        self._add_costs(plan, request, calls)
        tight = max(SMALLEST_CAP, 2 * likely.output)
        amounts = quota.amounts(first.settings, estimated, request.max_tokens, likely.output, tight)
        plan.quota = {(pools[first.name], bucket): amount for bucket, amount in amounts.items()}
        return plan

    def _add_costs(self, plan: Plan, request: Request, calls: dict[DryModel, Call]) -> None:
        """Add the likely cost on the first model, and the most that any of them could cost."""
        first = next(iter(calls))
        holds = {model: model.prices.hold(call) for model, call in calls.items()}
        retries = sum(model.settings.max_attempts * hold for model, hold in holds.items())
        if not request.max_tokens and any(m.settings.max_output_tokens is None for m in holds):
            retries += max(holds.values())  # A call that a chosen cap cut off.
        cost = first.prices.charge(plan.likely, first.tier(request))[0]
        usual_deadline = self._settings.queues.of(request.priority).deadline
        left = request.deadline or self._seconds_left or usual_deadline
        can_wait = has_time(left, self._settings.batches)
        if can_wait and may_batch(request, NEW, first.name, first.settings):
            live_cost, cost = cost, first.prices.charge(plan.likely, "batch")[0]
            plan.sums.update(batched=1, saved=live_cost - cost)
            if not left:  # With a deadline, any row may have to go live.
                holds[first] = first.prices.hold(calls[first], tier="batch")
        else:
            plan.live_model = first
        plan.sums.update(likely=cost, most=max(holds.values()), retries=retries)

    def _likely_tokens(self, request: Request, estimated_input: int, cap: int | None) -> Tokens:
        if billed := self._billed:
            input_tokens = round(estimated_input * billed.input / max(1, billed.estimated_input))
            output = round(billed.output / billed.jobs)
        else:
            input_tokens = estimated_input
            output = ASSUMED_TYPED if request.json_schema else ASSUMED_TEXT
        return Tokens(input_tokens, output if cap is None else min(output, cap))


def _shape(messages: list[Json]) -> tuple[object, ...]:
    """List each message's role and size in bytes, or nothing if any is more than plain text."""
    shape: list[object] = []
    for message in messages:
        if message.keys() != PLAIN_MESSAGE or not isinstance(text := message["content"], str):
            return ()
        shape += message["role"], len(text) if text.isascii() else len(text.encode())
    return tuple(shape)
