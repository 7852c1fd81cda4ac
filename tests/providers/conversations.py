"""Random requests that are valid in one dialect, written from the vendors' references.

Every text that a model must see is a unique word that starts with `Said`.
"""

import json
from itertools import count

PNG, PDF = "iVBORw0KGgo=", "JVBERi0="
IMAGE_URL, PDF_URL = f"data:image/png;base64,{PNG}", f"data:application/pdf;base64,{PDF}"
GRAMMAR = {"syntax": "lark", "definition": "start: /.+/"}
MARK = {"cache_control": {"type": "ephemeral"}}
LONG_NAME = "mcp__a_server_with_a_long_name__" + "and_a_tool_" * 5


class Writer:
    """The choices that all dialects share."""

    def __init__(self, rng):
        self.rng, self._numbers = rng, count()

    def maybe(self, share=0.3):
        return self.rng.random() < share

    def one(self, *choices):
        return self.rng.choice(choices)

    def some(self, **members):
        return {name: value for name, value in members.items() if self.maybe(0.2)}

    def said(self):
        return f"Said{next(self._numbers)}x" + self.one("", " ", "\n")

    def text(self):
        return self.one("", " \n") if self.maybe(0.15) else self.said()

    def rounds(self):
        return range(self.rng.randrange(5))

    def schema(self):
        kind = self.one("string", ["string", "null"])
        properties = {"properties": {"a": {"type": kind}}, "required": ["a"]}
        return {"type": "object", **properties, "additionalProperties": False}

    def names(self):
        return [f"tool{n}" for n in range(self.one(0, 1, 2, 3, 25))]

    def openai_hints(self):
        return self.some(
            temperature=self.one(0, 0.7, 1.5),
            top_p=0.9,
            user=self.one("ann", "ann@example.com"),
            prompt_cache_key="shop",
            prompt_cache_options={"mode": "explicit"},
            service_tier=self.one("default", "flex"),
        )


class Chat(Writer):
    def body(self):
        tools = [self.tool(name) for name in self.names()]
        body = {"messages": list(self.messages()), "max_completion_tokens": 4096}
        body |= self.openai_hints() | self.some(
            seed=7,
            presence_penalty=0.5,
            verbosity="low",
            reasoning_effort=self.one("none", "minimal", "high"),
            stop=self.one("END", "\n", ["\n\n", "END"]),
            prediction={"type": "content", "content": "a guess"},
        )
        if self.maybe(0.1):
            body["messages"].append({"role": "user", "content": "Answer in JSON."})
            body["response_format"] = {"type": "json_object"}
        if not tools:
            return body
        kind = tools[0]["type"]
        named = {"type": kind, kind: {"name": "tool0"}}
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
        choice = self.one("auto", "none", "required", named, allowed)
        return body | {"tools": tools} | self.some(tool_choice=choice, parallel_tool_calls=False)

    def tool(self, name):
        if self.maybe(0.1):
            form = self.one({"type": "text"}, {"type": "grammar", "grammar": GRAMMAR})
            return {"type": "custom", "custom": {"name": name} | self.some(format=form)}
        described = {"parameters": self.schema(), "strict": True} if self.maybe(0.9) else {}
        return {"type": "function", "function": {"name": name} | described}

    def messages(self):
        yield self.spoken()
        for _ in self.rounds():
            if self.maybe(0.6):
                yield self.spoken()
                continue
            ids = [self.one("call_", "functions.f:") + str(n) for n in range(self.one(1, 2))]
            content = self.one(None, "", self.text())
            yield {"role": "assistant", "content": content, "tool_calls": [*map(self.call, ids)]}
            for call_id in self.rng.sample(ids, len(ids)):
                yield {"role": "tool", "tool_call_id": call_id, "content": self.content("tool")}

    def spoken(self):
        role = self.one("user", "user", "assistant", "system", "developer")
        return {"role": role, "content": self.content(role)} | self.some(name="ann")

    def content(self, role):
        parts = [{"type": "text", "text": self.text()} for _ in range(self.one(1, 2))]
        if role == "user" and self.maybe():
            image = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
            file = {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_URL}}
            parts.append(self.one(image, file))
        return parts if self.maybe(0.5) else self.text()

    def call(self, call_id):
        if self.maybe(0.2):
            return {"id": call_id, "type": "custom", "custom": {"name": "f", "input": self.said()}}
        arguments = self.one("", "[1]", self.said(), json.dumps({"a": self.said()}))
        return {
            "id": call_id,
            "type": "function",
            "function": {"name": "f", "arguments": arguments},
        }


class Responses(Writer):
    def body(self):
        tools = [self.tool(name) for name in self.names()]
        body = {"input": list(self.items()), "max_output_tokens": 4096, "store": False}
        body |= self.openai_hints() | self.some(
            instructions=self.said(),
            reasoning=self.some(effort="low", summary="auto", context="all_turns"),
            text={"verbosity": "low"},
            include=["reasoning.encrypted_content", "web_search_call.action.sources"],
            truncation="auto",
            client_metadata={"thread_id": "1"},
            parallel_tool_calls=False,
            tool_choice=self.one("auto", "none"),
        )
        if not tools:
            return body
        if self.maybe():
            named = {"type": tools[0]["type"], "name": "tool0"}
            allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
            body["tool_choice"] = self.one("required", named, allowed)
        if self.maybe():
            name = self.one("crm", LONG_NAME[:64])
            tools = [{"type": "namespace", "name": name, "description": "", "tools": tools}]
        if self.maybe():
            body["input"].insert(
                0, {"type": "additional_tools", "role": "developer", "tools": tools}
            )
            return body
        return body | {"tools": tools + [{"type": "web_search"}] * self.maybe()}

    def tool(self, name):
        if self.maybe(0.1):
            return {"type": "custom", "name": name, "format": {"type": "grammar", **GRAMMAR}}
        function = {"type": "function", "name": name, "parameters": self.schema(), "strict": True}
        return function | self.some(defer_loading=False)

    def items(self):
        """An output may come any number of items after its call."""
        yield self.spoken()
        unanswered = []
        for number in range(self.rng.randrange(8)):
            if unanswered and self.maybe(0.5):
                yield self.output(unanswered.pop(self.rng.randrange(len(unanswered))))
            elif self.maybe(0.5):
                yield self.spoken()
            else:
                unanswered.append(self.call(self.one("call_", "c" * 50) + str(number)))
                yield unanswered[-1]
        yield from map(self.output, unanswered)

    def spoken(self):
        role = self.one("user", "user", "assistant", "system", "developer")
        if role != "assistant":
            return {"role": role, "content": self.content(has_images=role == "user")}
        parts = [{"type": "output_text", "text": self.text(), "annotations": []}]
        return {"type": "message", "role": role, "content": parts} | self.some(phase="commentary")

    def content(self, has_images):
        parts = [{"type": "input_text", "text": self.text()} for _ in range(self.one(0, 1, 2))]
        if has_images and self.maybe():
            parts.append({"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"})
        return parts if self.maybe(0.6) else self.text()

    def call(self, call_id):
        call = {"call_id": call_id, "name": "f"} | self.some(namespace="crm", id="fc_1")
        if self.maybe():
            return call | {"type": "custom_tool_call", "input": self.said()}
        return call | {"type": "function_call", "arguments": json.dumps({"a": self.said()})}

    def output(self, call):
        output = self.content(has_images=True)
        return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}


class Messages(Writer):
    def body(self):
        self._marks = iter([MARK] * 3)
        thinking = self.one({"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"})
        body = {"messages": list(self.turns()), "max_tokens": 4096} | self.some(
            system=self.one(self.said(), [self.block()]),
            thinking=self.one(thinking, {"type": "disabled"}),
            output_config={"effort": "medium"},
            stop_sequences=list("ABCDEF"[: self.one(1, 6)]),
            metadata={"user_id": self.one("ann", "u" * 200)},
            context_management={"edits": [{"type": "clear_thinking_20251015"}]},
            service_tier=self.one("auto", "standard_only"),
            **MARK,
        )
        if names := self.names()[:10] + [LONG_NAME] * self.maybe():
            body["tools"] = [self.tool(name) for name in names]
            forced = (
                [] if "thinking" in body else [{"type": "any"}, {"type": "tool", "name": names[-1]}]
            )
            alone = {"type": "auto", "disable_parallel_tool_use": True}
            body |= self.some(tool_choice=self.one(alone, {"type": "none"}, *forced))
        return body

    def mark(self):
        return next(self._marks, {}) if self.maybe() else {}

    def tool(self, name):
        tool = {"name": name, "input_schema": self.schema()}
        return tool | self.some(strict=True, defer_loading=False) | self.mark()

    def turns(self):
        yield {"role": "user", "content": self.blocks()}
        for number in self.rounds():
            if self.maybe():
                yield {"role": "system", "content": self.said()}
            ids = [f"toolu_{number}{n}" + self.one("", "x" * 70) for n in range(self.one(0, 1, 2))]
            words = [self.block()] if self.maybe() or not ids else []
            yield {"role": "assistant", "content": [*words, *map(self.call, ids)]}
            more = self.blocks() if self.maybe() or not ids else []
            yield {"role": "user", "content": [*map(self.result, ids), *more]}

    def block(self):
        return {"type": "text", "text": self.said()} | self.mark()

    def blocks(self):
        image = {"type": "base64", "media_type": "image/png", "data": PNG}
        pdf = {"type": "base64", "media_type": "application/pdf", "data": PDF}
        text = {"type": "text", "media_type": "text/plain", "data": self.said()}
        others = [("image", image), ("document", pdf), ("document", text)]
        blocks = [{"type": kind, "source": source} for kind, source in others if self.maybe(0.2)]
        return blocks + [self.block()] * (not blocks or self.maybe())

    def call(self, call_id):
        arguments = self.one({}, {"a": self.said()})
        name = self.one("f", LONG_NAME)
        return {"type": "tool_use", "id": call_id, "name": name, "input": arguments} | self.mark()

    def result(self, call_id):
        content = self.one({}, {"content": ""}, {"content": []}, {"content": self.blocks()})
        result = {"type": "tool_result", "tool_use_id": call_id} | content
        return result | self.some(is_error=True) | self.mark()


WRITERS = {"chat": Chat, "responses": Responses, "messages": Messages}
