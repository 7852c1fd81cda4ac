"""Where the dialects differ, as one table.

The lists of known members do not limit what a caller may send. They limit what goes to a server
that is not the dialect's own vendor, where an unknown member could mean anything.
"""

from dataclasses import dataclass

from sluiceway.config.sections import ProviderSettings
from sluiceway.schemas import Dialect, Request


@dataclass(frozen=True)
class Rules:
    vendor: str  # The dialect's own.
    conversation: str  # The member of a body that a job keeps as its `messages`.
    headers: tuple[str, ...]  # The caller's headers that go on to a provider of this dialect.
    params: frozenset[str]  # The known members of a body.
    members: frozenset[str]  # The known members of a message, a part of one, or a tool.
    types: frozenset[str]  # The known types of those.


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_SHARED_BY_OPENAI = _names(
    "tools tool_choice parallel_tool_calls temperature top_p top_k min_p top_logprobs seed stop"
    " frequency_penalty presence_penalty repetition_penalty service_tier thinking user"
    " safety_identifier prompt_cache_key prompt_cache_retention prompt_cache_options cache_control"
)
_IN_EVERY_DIALECT = _names("type id role content name description text strict cache_control")

DIALECTS: dict[Dialect, Rules] = {
    "chat": Rules(
        vendor="openai",
        conversation="messages",
        headers=("openai-beta",),
        params=_SHARED_BY_OPENAI
        | _names(
            "response_format prediction logit_bias logprobs verbosity reasoning_effort"
            " reasoning_summary"
        ),
        members=_IN_EVERY_DIALECT
        | _names(
            "tool_calls tool_call_id refusal function custom arguments input parameters format"
            " image_url url detail input_audio data file file_data filename prompt_cache_breakpoint"
            " reasoning_content reasoning reasoning_details extra_content is_error"
        ),
        types=_names("text refusal image_url input_audio file function custom"),
    ),
    "responses": Rules(
        vendor="openai",
        conversation="input",
        headers=("openai-beta", "x-codex-beta-features", "x-openai-internal-codex-responses-lite"),
        params=_SHARED_BY_OPENAI
        | _names(
            "instructions include reasoning text truncation store metadata client_metadata"
            " context_management max_tool_calls"
        ),
        members=_IN_EVERY_DIALECT
        | _names(
            "status phase call_id namespace arguments input output summary encrypted_content tools"
            " parameters format defer_loading execution annotations logprobs refusal image_url"
            " detail file_data filename input_audio data prompt_cache_breakpoint action operation"
            " environment"
        ),
        types=_names(
            "message reasoning function_call function_call_output custom_tool_call"
            " custom_tool_call_output additional_tools input_text output_text text refusal"
            " input_image input_file input_audio reasoning_text function custom namespace"
            " tool_search tool_search_call tool_search_output shell shell_call shell_call_output"
            " local_shell local_shell_call local_shell_call_output apply_patch apply_patch_call"
            " apply_patch_call_output"
        ),
    ),
    "messages": Rules(
        vendor="anthropic",
        conversation="messages",
        headers=("anthropic-version", "anthropic-beta"),
        params=_names(
            "system tools tool_choice stop_sequences temperature top_p top_k thinking output_config"
            " metadata cache_control context_management compaction service_tier inference_geo"
        ),
        members=_IN_EVERY_DIALECT
        | _names(
            "source media_type data url title context citations thinking signature input caller"
            " tool_use_id is_error tool_name tool input_schema input_examples defer_loading"
            " eager_input_streaming allowed_callers output_config clear_at"
        ),
        types=_names(
            "text image document search_result thinking redacted_thinking tool_use tool_result"
            " tool_reference tool_addition tool_removal compaction base64 url content custom"
            " bash text_editor memory server_tool_use"
        ),
    ),
}
# A reply of Responses repeats these members of its request, which an agent sends in every turn.
# Where they are the same, a stored reply has `True` in their place.
ECHOED = ("instructions", "tools")
OPENAIS_HOSTS = (
    "openai",
    "azure",
)  # These serve OpenAI's two dialects as OpenAI defines them.


def passes_through(request: Request, provider: ProviderSettings) -> bool:
    """Whether this provider gets the request as its caller wrote it, and gives its own reply.

    Chat passes through only to OpenAI's hosts. Other servers depart from that API in many small
    ways, which the chat wire format mends in both directions.
    """
    if request.json_schema is not None and provider.schema_mode != "native":
        return False  # The schema has to be written into the prompt.
    if request.batch:
        return False  # The lines of a batch have no headers of their own, and share one endpoint.
    is_openai = provider.kind in ("openai", "compatible")
    match request.dialect:
        case "messages":
            return provider.kind == "anthropic"
        case "responses" if provider.api is None:
            return provider.kind == "openai" and provider.vendor in OPENAIS_HOSTS
        case "responses":
            return is_openai and provider.api == "responses"
        case "chat":
            return is_openai and provider.api in (None, "chat") and provider.vendor in OPENAIS_HOSTS
    return False
