"""Random requests and replies in each dialect, with members that no release has heard of."""

import random
from dataclasses import dataclass

WORDS = ("none", "naïve", "🙂", '"quoted"', "a\\b", "line\nbreak", "\u2028", "data: x", " ", "{}")
MARK = {"type": "ephemeral"}


@dataclass
class Exchange:
    """A request's body, and one answer to it: whole, and as a stream."""

    body: dict
    whole: dict
    events: list


class Generator(random.Random):
    def text(self):
        return "Hi" + " ".join(self.choices(WORDS, k=self.randint(1, 40)))

    def value(self, depth=0):
        scalars = [self.text(), self.randint(-9, 2**40), 0.1, True, None]
        if depth > 1 or self.random() < 0.5:
            return self.choice(scalars)
        return self.mixed({f"k{n}": self.value(depth + 1) for n in range(3)}, novel=False)

    def mixed(self, members, novel=True):
        """These members in any order, at times beside a new one."""
        if novel and self.random() < 0.5:
            members = members | {f"novel_{self.randint(0, 99)}": [self.value()]}
        return dict(self.sample(list(members.items()), len(members)))

    def some(self, members):
        return {name: value for name, value in members.items() if self.random() < 0.5}

    def schema(self):
        properties = {name: {"type": "string"} for name in self.sample("abcdef", 4)}
        return self.mixed({"type": "object", "properties": properties}, novel=False)

    def messages(self, answer=None):
        def say():
            return self.mixed(
                {"type": "text", "text": self.text()} | self.some({"cache_control": MARK})
            )

        turns = [{"role": "user", "content": self.choice([self.text(), [say(), say()]])}]
        for n in range(self.randint(0, 3)):
            thinking = {"type": "thinking", "thinking": self.text(), "signature": f"sig{n}"}
            call = {
                "type": "tool_use",
                "id": f"toolu_{n}",
                "name": "f",
                "input": {"x": self.value()},
            }
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": [say()]}
            turns += [
                {"role": "assistant", "content": [self.mixed(thinking), say(), self.mixed(call)]},
                {"role": "user", "content": [self.mixed(result), {"type": "novel_block"}]},
                {"role": "system", "content": self.text()},
            ]
        optional = {
            "system": self.choice([self.text(), [say(), say()]]),
            "tools": [self.mixed({"name": "f", "input_schema": self.schema()})],
            "temperature": 0.5,
            "thinking": self.mixed({"type": "adaptive"}),
            "metadata": {"user_id": self.text()},
            "stop_sequences": ["END"],
            "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
        }
        body = {"max_tokens": 999, "messages": list(map(self.mixed, turns))} | self.some(optional)

        text, usage = answer or self.text(), {"input_tokens": 9, "output_tokens": 4}
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "theirs"}
        ending = {
            "stop_reason": self.choice(["end_turn", "stop_sequence", "pause_turn", "refusal"])
        }
        whole = head | ending | {"content": [self.mixed({"type": "text", "text": text})]}
        events = [
            {
                "type": "message_start",
                "message": self.mixed(head | {"content": [], "usage": usage}),
            },
            {"type": "ping"},
            {
                "type": "content_block_start",
                "index": 0,
                "content_block": {"type": "text", "text": ""},
            },
            *(
                {
                    "type": "content_block_delta",
                    "index": 0,
                    "delta": {"type": "text_delta", "text": t},
                }
                for t in (text[:2], text[2:])
            ),
            {"type": "novel_event"},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": ending, "usage": usage},
            {"type": "message_stop"},
        ]
        return Exchange(body, self.mixed(whole | {"usage": usage}), list(map(self.mixed, events)))

    def responses(self, answer=None):
        def say(role, kind="input_text"):
            content = [self.mixed({"type": kind, "text": self.text()})]
            return {
                "type": "message",
                "id": f"msg_{self.random()}",
                "role": role,
                "content": content,
            }

        tool = self.mixed({"type": "function", "name": "f", "parameters": self.schema()})
        namespace = {"type": "namespace", "name": "n", "tools": [tool]}
        items = [
            {"type": "additional_tools", "role": "developer", "tools": [namespace]},
            say("user"),
        ]
        for n in range(self.randint(0, 3)):
            items += [
                {"type": "reasoning", "id": f"rs_{n}", "content": None, "encrypted_content": "x"},
                say("assistant", "output_text"),
                {"type": "function_call", "call_id": f"c{n}", "name": "f", "arguments": "{ }"},
                {"type": "function_call_output", "call_id": f"c{n}", "output": self.text()},
                {"type": "novel_item"},
            ]
        optional = {
            "instructions": self.text(),
            "tools": [tool, namespace],
            "reasoning": self.mixed({"effort": "low", "context": "all_turns"}),
            "client_metadata": {"session": self.text()},
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "k" * 80,
            "max_output_tokens": 999,
        }
        body = {"input": list(map(self.mixed, items)), "store": False} | self.some(optional)

        item, text = self.mixed(say("assistant", "output_text")), answer or self.text()
        item["content"][0]["text"] = text
        usage = {"input_tokens": 9, "output_tokens": 4}
        head = {"id": "resp_theirs", "object": "response", "model": "theirs"}
        echo = {name: body.get(name) for name in ("instructions", "tools")}
        whole = self.mixed(head | echo | {"status": "completed", "output": [item], "usage": usage})
        delta = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        events = [
            {"type": "response.created", "response": self.mixed(head | {"output": []})},
            {
                "type": "response.output_item.added",
                "output_index": 0,
                "item": item | {"content": []},
            },
            *(
                {"type": "response.output_text.delta", **delta, "delta": t}
                for t in (text[:2], text[2:])
            ),
            {"type": "response.novel"},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": whole},
        ]
        events = [self.mixed(event | {"sequence_number": n}) for n, event in enumerate(events)]
        return Exchange(body, whole, events)

    def chat(self, answer=None):
        parts = [self.mixed({"type": "text", "text": self.text()}), {"type": "novel_part"}]
        turns = [{"role": "developer", "content": self.text()}, {"role": "user", "content": parts}]
        for n in range(self.randint(0, 3)):
            function = self.mixed({"name": "f", "arguments": "{ }"}, novel=False)
            call = self.mixed({"id": f"c{n}", "type": "function", "function": function})
            turns += [
                {"role": "assistant", "content": self.choice([None, "So"]), "tool_calls": [call]},
                {"role": "tool", "tool_call_id": f"c{n}", "content": self.text()},
            ]
        function = self.mixed({"name": "f", "parameters": self.schema()})
        form = self.mixed({"name": "x", "strict": False, "schema": self.schema()}, novel=False)
        form = self.mixed({"type": "json_schema", "json_schema": form}, novel=False)
        optional = {
            "tools": [self.mixed({"type": "function", "function": function})],
            "response_format": form,
            "temperature": 0.5,
            "stop": ["END"],
            "seed": 7,
            "max_completion_tokens": 999,
        }
        body = {"messages": list(map(self.mixed, turns))} | self.some(optional)

        text = answer or ('{"a": "b"}' if "response_format" in body else self.text())
        head = {"id": "chatcmpl-theirs", "model": "theirs", "system_fingerprint": "fp"}
        usage = {"prompt_tokens": 9, "completion_tokens": 4}
        message = self.mixed({"role": "assistant", "content": text})
        choice = self.mixed({"index": 0, "message": message, "finish_reason": "stop"})
        chunks = [
            {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]},
            *(
                {"choices": [{"index": 0, "delta": self.mixed({"content": t})}]}
                for t in (text[:2], text[2:])
            ),
            {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
            {"choices": [], "usage": usage},
        ]
        events = [*(self.mixed(head | chunk) for chunk in chunks), "[DONE]"]
        return Exchange(body, self.mixed(head | {"choices": [choice], "usage": usage}), events)
