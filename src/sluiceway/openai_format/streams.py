"""A job's events as the server-sent events of Chat Completions and of Responses."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

from pydantic_core import to_json

from sluiceway.openai_format import chat, errors
from sluiceway.openai_format.common import CALL_MEMBERS, origin, refusal_of, text_of, vendor_members
from sluiceway.openai_format.responses import Response, summary_part, text_part
from sluiceway.schemas import Event, Json, Reply


class Stream(ABC):
    """Writes one answer: `opening`, `add` for each event, and then `finish` or `fail`."""

    opening: bytes

    def __init__(self, fields: Json) -> None:
        self._has_schema = fields.get("schema") is not None
        tools = fields["params"].get("tools", ())
        self._custom_tools = [tool["custom"].get("name") for tool in tools if "custom" in tool]
        self._begun_calls: set[int | None] = set()
        self.begin_answer()

    def begin_answer(self) -> None:
        """Forget the text that was held back, if another call's answer takes its place."""
        self._expects_json, self._holds_text = self._has_schema, False

    def add(self, event: Event) -> bytes:
        if event.type == "reasoning":
            return self._reasoning(event.text)
        if event.type == "tool_call":
            kind = "custom" if event.name in self._custom_tools else "function"
            is_new = event.index not in self._begun_calls
            self._begun_calls.add(event.index)
            return self._tool_call(event, kind, is_new)
        if self._expects_json:
            if event.text.isspace():
                return b""
            # Clients cannot parse JSON in a fence or in prose. It comes bare, at the end.
            self._expects_json, self._holds_text = False, event.text.lstrip()[:1] not in "{["
        return b"" if self._holds_text else self._text(event.text)

    def finish(self, reply: Reply) -> bytes:
        return (self._text(text_of(reply)) if self._holds_text else b"") + self._closing(reply)

    @abstractmethod
    def fail(self, error: errors.ApiError) -> bytes: ...

    @abstractmethod
    def _text(self, piece: str) -> bytes: ...

    @abstractmethod
    def _reasoning(self, piece: str) -> bytes: ...

    @abstractmethod
    def _tool_call(self, event: Event, kind: str, is_new: bool) -> bytes: ...

    @abstractmethod
    def _closing(self, reply: Reply) -> bytes: ...


class ChatStream(Stream):
    def __init__(self, job_id: str, fields: Json, include_usage: bool) -> None:
        super().__init__(fields)
        self._include_usage = include_usage
        self._head = {
            "id": chat.completion_id(job_id),
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": fields["route"],  # Which model answers is known only at the end.
        }
        self.opening = _data(self._chunk({"role": "assistant", "content": ""}))

    def fail(self, error: errors.ApiError) -> bytes:
        return _data(error.body())

    def _text(self, piece: str) -> bytes:
        return _data(self._chunk({"content": piece}))

    def _reasoning(self, piece: str) -> bytes:
        return _data(self._chunk({"reasoning_content": piece}))

    def _tool_call(self, event: Event, kind: str, is_new: bool) -> bytes:
        called = {CALL_MEMBERS[kind]: event.text} | ({"name": event.name} if is_new else {})
        call: Json = {"index": event.index, kind: called}
        call |= {"id": event.id, "type": kind} if is_new else {}
        return _data(self._chunk({"tool_calls": [call]}))

    def _closing(self, reply: Reply) -> bytes:
        self._head["model"] = reply.model or reply.source
        delta, by_call = vendor_members(reply.message)
        if reply.reasoning:  # It has come already, in pieces.
            delta.pop("reasoning_content", None)
            delta.pop("reasoning", None)
        if reply.annotations:
            delta["annotations"] = reply.annotations
        if refusal := refusal_of(reply):
            delta["refusal"] = refusal
        if by_call:
            calls = enumerate(reply.tool_calls)
            delta["tool_calls"] = [
                {"index": index, call["type"]: {CALL_MEMBERS[call["type"]]: ""}} | extra
                for index, call in calls
                if (extra := by_call.get(call["id"]))
            ]
        chunks = [self._chunk(delta)] if delta else []
        chunks.append(self._chunk({}, chat.finish_reason(reply), reply.logprobs))
        if self._include_usage:
            chunks.append(self._head | {"choices": [], "usage": chat.usage(reply)})
        chunks[-1]["sluiceway"] = origin(reply)
        return b"".join(map(_data, chunks)) + b"data: [DONE]\n\n"

    def _chunk(self, delta: Json, finish_reason: str | None = None, logprobs: Any = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return self._head | {"choices": [choice]}


class ResponseStream(Stream):
    """Items are marked done only at the end, since only the whole reply has their signatures."""

    def __init__(self, response: Response) -> None:
        super().__init__(response.fields)
        self._response, self.numbers = response, count()
        self._positions: dict[str, int] = {}  # Of the items that have been added, by id.
        first = response.unanswered("queued" if response.background else "in_progress")
        self.opening = self._event("created", response=first)
        self.opening += self._event("in_progress", response=first | {"status": "in_progress"})

    def waiting(self) -> bytes:
        """An event that says nothing new. It leaves out the large parts of the request."""
        brief: Json = self._response.unanswered("in_progress") | {"instructions": None, "tools": []}
        return self._event("in_progress", response=brief)

    def fail(self, error: errors.ApiError) -> bytes:
        """Some clients look for an `error` event, and others for a failed response."""
        details = error.body()["error"]
        event = details | {"type": "error", "sequence_number": next(self.numbers)}
        status = "cancelled" if error.code == "cancelled" else "failed"
        failed = self._response.unanswered(status, errors.in_response(error, is_streamed=True))
        told = b"event: error\n" + _data(event | {"error": details})
        return told + self._event("failed", response=failed)

    def _text(self, piece: str) -> bytes:
        item, events = self._response.message("in_progress", []), b""
        if added := self._add(item):
            events = added + self._of(
                item, "content_part.added", content_index=0, part=text_part("")
            )
        return events + self._of(
            item, "output_text.delta", content_index=0, delta=piece, logprobs=[]
        )

    def _reasoning(self, piece: str) -> bytes:
        item, events = self._response.reasoning(None), b""
        if added := self._add(item):
            part = summary_part("")
            events = added + self._of(
                item, "reasoning_summary_part.added", summary_index=0, part=part
            )
        return events + self._of(item, "reasoning_summary_text.delta", summary_index=0, delta=piece)

    def _tool_call(self, event: Event, kind: str, is_new: bool) -> bytes:
        member = CALL_MEMBERS[kind]
        call = {"id": event.id, "type": kind, kind: {"name": event.name, member: ""}}
        item = self._response.tool_call(event.index or 0, call, "in_progress")
        return self._add(item) + self._of(item, f"{item['type']}_{member}.delta", delta=event.text)

    def _closing(self, reply: Reply) -> bytes:
        whole = self._response.answered(reply, time.time())
        added = [self._announce(item) for item in whole["output"]]
        whole["output"].sort(key=lambda item: self._positions[item["id"]])
        done = [event for item in whole["output"] for event in self._done(item)]
        last = self._event(whole["status"], response=whole, sluiceway=origin(reply))
        return b"".join([*added, *done, last])

    def _done(self, item: Json) -> Iterator[bytes]:
        match item:
            case {"type": "message", "content": parts}:
                for index, part in enumerate(parts):
                    yield from self._part_done(item, index, part)
            case {"type": "reasoning", "summary": [part]}:
                yield self._of(
                    item, "reasoning_summary_text.done", summary_index=0, text=part["text"]
                )
                yield self._of(item, "reasoning_summary_part.done", summary_index=0, part=part)
            case {"type": "function_call", "name": name, "arguments": arguments}:
                yield self._of(item, "function_call_arguments.done", name=name, arguments=arguments)
            case {"type": "custom_tool_call", "input": text}:
                yield self._of(item, "custom_tool_call_input.done", input=text)
        yield self._event("output_item.done", output_index=self._positions[item["id"]], item=item)

    def _part_done(self, item: Json, index: int, part: Json) -> Iterator[bytes]:
        of_part = partial(self._of, item, content_index=index)
        if refusal := part.get("refusal"):  # No piece of it has come before.
            yield of_part("content_part.added", part=part | {"refusal": ""})
            yield of_part("refusal.delta", delta=refusal)
            yield of_part("refusal.done", refusal=refusal)
        else:
            yield of_part("output_text.done", text=part["text"], logprobs=part["logprobs"])
        yield of_part("content_part.done", part=part)

    def _announce(self, item: Json) -> bytes:
        """Announce a whole item of which no piece has come. A refusal's part is added later."""
        is_refusal = item["type"] == "message" and "refusal" in item["content"][0]
        return self._add(item | {"content": []} if is_refusal else item)

    def _add(self, item: Json) -> bytes:
        """Announce an item, unless that has been done."""
        if item["id"] in self._positions:
            return b""
        position = self._positions[item["id"]] = len(self._positions)
        return self._event("output_item.added", output_index=position, item=item)

    def _of(self, item: Json, name: str, /, **members: Any) -> bytes:
        return self._event(
            name, item_id=item["id"], output_index=self._positions[item["id"]], **members
        )

    def _event(self, name: str, /, **members: Any) -> bytes:
        event = {"type": f"response.{name}", "sequence_number": next(self.numbers), **members}
        return f"event: response.{name}\n".encode() + _data(event)


def _data(event: Json) -> bytes:
    return b"data: " + to_json(event) + b"\n\n"
