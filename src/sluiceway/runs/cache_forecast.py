"""How much of a run's input the prompt cache is likely to give, for a dry run."""

from collections import OrderedDict
from dataclasses import replace

from sluiceway.calls.call import Tokens
from sluiceway.config.sections import ProviderSettings
from sluiceway.requests.outline import outline
from sluiceway.schemas import Request

MIN_TOKENS = 1_024  # The least that a vendor caches.
MAX_PREFIXES = 100_000  # As many as the pool remembers.


class CacheForecast:
    """Assumes that a shared prefix is written once, and read by every later row that has it."""

    def __init__(self) -> None:
        self._is_written: OrderedDict[bytes, bool] = OrderedDict()  # By the prefix's name.

    def add(self, request: Request, provider: ProviderSettings, tokens: Tokens) -> list[Tokens]:
        """Count a row, and return the tokens of the calls whose use of the cache that reveals.

        Only a second row shows that a prefix is shared, and so that the first row writes it.
        """
        rules, known = provider.prompt_cache_rules, self._is_written
        if tokens.input < MIN_TOKENS or provider.prompt_cache == "off" or not rules.is_known:
            return []
        if request.history or not (prompt := outline(request, request.messages)):
            return []
        sizes = {cut.name: tokens.input * cut.size // prompt.cuts[-1].size for cut in prompt.cuts}
        shared = [name for name, size in sizes.items() if name in known and size >= MIN_TOKENS]
        read = max((sizes[name] for name in shared), default=0)
        written = max((sizes[name] for name in shared if known[name]), default=0)
        for name in sizes:
            known[name] = known.pop(name, False) or name in shared
        while len(known) > MAX_PREFIXES:
            known.popitem(last=False)
        write = replace(tokens, cache_write=read - written if rules.marks else 0)
        return [replace(tokens, cached=read), write]
