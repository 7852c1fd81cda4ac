"""Which of a call's tools the provider runs itself, and how often it may use them.

Such a hosted tool adds to the bill in two ways: a fee for each use, and its results, which the
model reads as more input.
"""

import re
from collections import Counter
from typing import Any

from sluiceway.schemas import Json

DEFAULT_USES = 5  # The bound that is sent with a hosted tool whose request names none.
LOOP_LIMIT = 10  # Anthropic pauses a turn after this many rounds of the tools that take no bound.

OWN_TOOLS = frozenset({"", "function", "custom", "namespace"})
# The vendor defines these, in a prompt of its own, and the caller runs them.
PREDEFINED_TOOLS = frozenset(
    {"bash", "text_editor", "memory", "wait", "computer", "computer_toolset", "browser_toolset"}
    | {"computer_use_preview", "local_shell", "apply_patch"}
)
TAKES_MAX_USES = frozenset({"web_search", "web_fetch"})  # On Anthropic's Messages API.
ANTHROPICS_UNBOUNDED = frozenset({"code_execution", "mcp_toolset", "tool_search_tool"})
# These parameters of Chat Completions turn on one search for the whole call.
SEARCH_PARAMS = ("web_search_options", "search_parameters", "enable_search")
SEARCHING_MODEL = re.compile(r"-search-(preview|api)|[:-]online$|(^|/)(sonar|compound)\b")
SUFFIX = re.compile(r"(_bm25|_regex)?(_\d[\d_]+)?$")


def name_of(tool: Json) -> str:
    """A tool's type without its version: `web_search` for `web_search_20250305`."""
    kind = tool.get("type")
    return SUFFIX.sub("", kind[:100], count=1) if isinstance(kind, str) else ""


def is_hosted(tool: Json) -> bool:
    """Whether the provider runs this tool. One that we do not know is taken to be hosted."""
    match tool:
        case {"execution": "client"} | {"environment": {"type": "local"}}:
            return False
    return (name := name_of(tool)) not in OWN_TOOLS and name not in PREDEFINED_TOOLS


def offered(params: Json) -> list[Json]:
    """The entries of `tools` that the vendor defines, whether it runs them or the caller does."""
    return [tool for tool in _dicts(params.get("tools")) if name_of(tool) not in OWN_TOOLS]


def most_uses(tool: Json, params: Json) -> int:
    """How often one call may use this hosted tool."""
    if name_of(tool) in ANTHROPICS_UNBOUNDED:
        return LOOP_LIMIT
    bounds = (tool.get("max_uses"), params.get("max_tool_calls"))
    return max((each for each in bounds if type(each) is int and each > 0), default=DEFAULT_USES)


def used_once(params: Json, model: str) -> set[str]:
    """The hosted tools that a parameter or the model's name turns on, for one use in each call."""
    plugins = [each for each in _dicts(params.get("plugins")) if each.get("enabled") is not False]
    names = {"web_search" if each.get("id") == "web" else str(each.get("id")) for each in plugins}
    is_asked = any(params.get(name) not in (None, False) for name in SEARCH_PARAMS)
    return names | {"web_search"} if is_asked or SEARCHING_MODEL.search(model) else names


def hosted_uses(params: Json, model: str) -> Counter[str]:
    """The most uses that one call can make of each hosted tool."""
    uses = Counter(used_once(params, model))
    for tool in filter(is_hosted, offered(params)):
        uses[name_of(tool)] += most_uses(tool, params)
    if params.get("mcp_servers"):  # An earlier form of the API needs no entry in `tools`.
        uses.setdefault("mcp_toolset", LOOP_LIMIT)
    return uses


def _dicts(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
