"""Marking the ends of prefixes in a call's body, in each vendor's way.

The body is changed and the request is not, so a job's identity, the answer cache and replay know
nothing of marks. Whatever is changed is copied first, since the body shares parts with the request.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from sluiceway.calls.call import INSTRUCTING_ROLES
from sluiceway.config.sections import ProviderSettings
from sluiceway.providers.passing import like
from sluiceway.requests.outline import (
    CACHE_OPTIONS,
    Cut,
    Outline,
    Place,
    text_of,
)
from sluiceway.schemas import Json

MAX_MARKS = 3  # Vendors take four, and the end of the prompt may need one.
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
# The types of block that take a mark.
_ANTHROPIC = ("text", "image", "document", "tool_use", "tool_result", "search_result")
_OPENAI = (
    *("text", "image_url", "input_audio", "file"),
    *("input_text", "input_image", "input_file"),
)


def may_mark(settings: ProviderSettings, prompt: Outline) -> bool:
    """Whether the provider takes marks, and the caller and the operator have left them to us."""
    has_own = prompt.has_marks or any(name in settings.params for name in CACHE_OPTIONS)
    return (
        settings.prompt_cache == "auto" and bool(settings.prompt_cache_rules.marks) and not has_own
    )


def marked(body: Json, settings: ProviderSettings, whole: Outline, cuts: Sequence[Cut]) -> Json:
    """Return the body, marked so that the cache keeps these prefixes of it and no others."""
    places, at_end = [cut.place for cut in cuts if cut.place], whole.cuts[-1] in cuts
    is_anthropic = settings.prompt_cache_rules.marks == "cache_control"
    prompt = _Prompt(body, *((EPHEMERAL, _ANTHROPIC) if is_anthropic else (BREAKPOINT, _OPENAI)))
    # From the last, so that each split leaves the earlier places where they were.
    for place in reversed(places[-MAX_MARKS:]):
        prompt.mark_before(place)
    if is_anthropic and at_end:
        prompt.mark_last_of(len(prompt.blocks))
    members = prompt.body()
    if not (is_anthropic or at_end):  # OpenAI marks the end unless it is told not to.
        members = members | {"prompt_cache_options": {"mode": "explicit"}}
    return like(body, members)


class _Block:
    """One block of the body's prompt, and the blocks that marks have made of it."""

    def __init__(self, holder: int, role: Any, block: Any) -> None:
        self.holder, self.role, self.pieces = holder, role, [block]
        self.text = text_of(block) if role in ("user", *INSTRUCTING_ROLES) else None
        self.is_changed = False


class _Prompt:
    """A body's prompt as one list of blocks. Holder -2 is its `tools`, and -1 its `system`."""

    def __init__(self, body: Json, mark: Json, markable: Sequence[str]) -> None:
        self._body, self._mark, self._markable = body, mark, markable
        self._member = "input" if "input" in body else "messages"
        given = body[self._member]
        self._turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self.blocks = list(self._blocks())

    def mark_before(self, place: Place) -> None:
        texts = {i: b.text for i, b in enumerate(self.blocks) if b.text}
        found = [i for i, text in texts.items() if text == place.text]
        # A schema may have been added to the system message's text.
        found = found or [i for i, text in texts.items() if text.startswith(place.text)]
        if place.occurrence >= len(found):
            return
        block = self.blocks[index := found[place.occurrence]]
        if not place.offset:
            self.mark_last_of(index)
            return
        first = block.pieces[0]
        before, after = first["text"][: place.offset], first["text"][place.offset :]
        if before.strip() and after.strip():
            plain = {"type": first["type"], "text": before}
            block.pieces[:1], block.is_changed = [plain | self._mark, first | {"text": after}], True

    def mark_last_of(self, count: int) -> None:
        """Mark the last of the first `count` blocks that can take a mark."""
        for block in reversed(self.blocks[:count]):
            last = block.pieces[-1]
            if isinstance(last, dict) and (
                block.holder == -2 or last.get("type") in self._markable
            ):
                block.pieces[-1], block.is_changed = last | self._mark, True
                return

    def body(self) -> Json:
        body, turns = dict(self._body), list(self._turns)
        for holder in {block.holder for block in self.blocks if block.is_changed}:
            pieces = [piece for b in self.blocks if b.holder == holder for piece in b.pieces]
            if holder < 0:
                body["tools" if holder == -2 else "system"] = pieces
            else:
                turns[holder] = turns[holder] | {"content": pieces}
                body[self._member] = turns
        return body

    def _blocks(self) -> Iterator[_Block]:
        if self._mark is EPHEMERAL:
            yield from (_Block(-2, None, tool) for tool in self._body.get("tools") or ())
        system = {"role": "system", "content": self._body.get("system")}
        for holder, turn in enumerate([system, *self._turns], -1):
            role, content = turn.get("role"), turn.get("content") or []
            if isinstance(content, str):
                on_responses = "output_text" if role == "assistant" else "input_text"
                content = [
                    {"type": on_responses if "input" in self._body else "text", "text": content}
                ]
            yield from (_Block(holder, role, block) for block in content)
