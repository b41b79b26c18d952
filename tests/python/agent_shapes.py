"""Sessions of our own words in the shapes of Codex, Claude Code and OpenCode, on official clients.

Reads `{"url": ..., "histories": ...}` from standard input. Without `histories` it begins a session
for each agent, and with those of an earlier run it resumes them and begins others. Prints the
histories, and for each step the tokens that were reused, were computed and had changed.
"""

import json
import sys
from random import Random

import anthropic_shapes
import openai_shapes

SETTINGS = json.load(sys.stdin)
OPENAI = openai_shapes.connect(SETTINGS["url"] + "/v1")
ANTHROPIC = anthropic_shapes.connect(SETTINGS["url"], api_key="unused")
WORDS = ["keeper", "wrote", "weather", "ships", "storm", "winter", "lamp", "night", "sea", "rocks"]
SCHEMA = {
    "type": "object",
    "properties": {"command": {"enum": ["ls", "pwd"]}},
    "required": ["command"],
    "additionalProperties": False,
}
SHELL = {"name": "shell", "description": "Runs a command."}
REPLY_TOKENS = 80


def prose(topic: str, lines: int) -> str:
    random = Random(topic)
    return "\n".join(" ".join(random.choices(WORDS, k=12)) for _ in range(lines))


def tokens(*texts: str) -> int:
    body = {"prompt": "".join(texts), "add_special_tokens": False}
    return OPENAI.post("/tokenize", body=body, cast_to=object)["count"]


def blocks(kind: str, *texts: str) -> list[dict]:
    return [{"type": kind, "text": text} for text in texts]


class Session:
    """`send` adds the reply to the history, and returns the tokens reused and computed."""

    def __init__(self, name: str, folder: str, history: list | None = None) -> None:
        self.name, self.history = name, history or []
        self.rules = prose(type(self).__name__, 200)
        self.place = f"{folder} is the working folder.\n{prose('place', 10)}"
        self.call_id = None


class Codex(Session):
    def after_task(self) -> str:
        return ""

    def after_folder(self) -> str:
        return self.place

    def say(self, text: str) -> None:
        self.history += [{"role": "user", "content": blocks("input_text", text)}]

    def answer_call(self, text: str) -> None:
        self.history += [{"type": "function_call_output", "call_id": self.call_id, "output": text}]

    def send(self, must_call: bool) -> tuple[int, int]:
        opening = [("developer", prose("skills", 20)), ("developer", prose("sandbox", 5))]
        opening += [("user", self.place)]
        items = [{"role": role, "content": blocks("input_text", text)} for role, text in opening]
        shell = SHELL | {"type": "function", "parameters": SCHEMA, "strict": False}
        group = {"type": "namespace", "name": "system", "description": "Local.", "tools": [shell]}
        *events, last = OPENAI.responses.create(
            model="m",
            instructions=self.rules,
            input=items + self.history,
            tools=[group, {"type": "web_search"}],
            tool_choice="required" if must_call else "auto",
            parallel_tool_calls=False,
            include=["reasoning.encrypted_content"],
            max_output_tokens=REPLY_TOKENS,
            store=False,
            prompt_cache_key=self.name,
            extra_headers={"session-id": self.name},
            stream=True,
        )
        for item in (it.item for it in events if it.type == "response.output_item.done"):
            self.history += [item.to_dict() | {"id": f"item_{len(self.history)}"}]
            self.call_id = getattr(item, "call_id", None)
        usage = last.response.usage
        reused = usage.input_tokens_details.cached_tokens
        return reused, usage.input_tokens - reused


class ClaudeCode(Session):
    TOOLS = [SHELL | {"input_schema": SCHEMA}]
    NOTE = f"<note>\n{prose('note', 12)}\n</note>\n"

    def after_task(self) -> str:
        return prose("skills", 20)

    def after_folder(self) -> str:
        return self.place + json.dumps(self.TOOLS) + self.NOTE + self.after_task()

    def say(self, text: str) -> None:
        texts = [text] if self.history else [self.NOTE, text]
        self.history += [{"role": "user", "content": blocks("text", *texts)}]

    def answer_call(self, text: str) -> None:
        result = {"type": "tool_result", "tool_use_id": self.call_id, "content": text}
        self.history += [{"role": "user", "content": [result]}]

    def send(self, must_call: bool) -> tuple[int, int]:
        billing = f"x-anthropic-billing-header: session={self.name};"
        system = blocks("text", billing, self.rules, self.place)
        system[-1]["cache_control"] = {"type": "ephemeral"}
        first, *rest = self.history
        note = self.after_task() if rest else blocks("text", self.after_task())
        with ANTHROPIC.beta.messages.stream(
            model="m",
            system=system,
            messages=[first, {"role": "system", "content": note}, *rest],
            tools=self.TOOLS,
            tool_choice={"type": "any" if must_call else "auto"},
            max_tokens=REPLY_TOKENS,
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": []},
            metadata={"user_id": self.name},
            extra_headers={"x-claude-code-session-id": self.name},
        ) as live:
            message = live.get_final_message()
        content = [block.to_dict() for block in message.content]
        self.history += [{"role": "assistant", "content": content}]
        self.call_id = content[-1]["id"] if must_call else None
        return message.usage.cache_read_input_tokens, message.usage.input_tokens


class OpenCode(Session):
    TOOLS = [{"type": "function", "function": SHELL | {"parameters": SCHEMA}}]

    def after_task(self) -> str:
        return ""

    def after_folder(self) -> str:
        return self.place + json.dumps(self.TOOLS)

    def say(self, text: str) -> None:
        self.history += [{"role": "user", "content": text}]

    def answer_call(self, text: str) -> None:
        self.history += [{"role": "tool", "tool_call_id": self.call_id, "content": text}]

    def send(self, must_call: bool) -> tuple[int, int]:
        request = {"model": "m", "max_tokens": REPLY_TOKENS}
        request["extra_headers"] = {"x-session-id": self.name}
        with OPENAI.chat.completions.stream(
            **request,
            messages=[{"role": "system", "content": f"{self.rules}\n{self.place}"}, *self.history],
            tools=self.TOOLS,
            tool_choice="required" if must_call else "auto",
            stream_options={"include_usage": True},
        ) as live:
            reply = live.until_done().current_completion_snapshot
        # A side request, which must not take the place of the session's state.
        title = [{"role": "system", "content": "Name this chat."}, self.history[0]]
        OPENAI.chat.completions.create(**request, messages=title)
        message = reply.choices[0].message
        self.history += [message.to_dict()]
        self.call_id = message.tool_calls[0].id if must_call else None
        reused = reply.usage.prompt_tokens_details.cached_tokens
        return reused, reply.usage.prompt_tokens - reused


def main() -> None:
    steps, histories = [], SETTINGS.get("histories", {})

    def step(name: str, session: Session, *changed: str, must_call: bool = False) -> None:
        reused, computed = session.send(must_call)
        figures = {"reused": reused, "computed": computed, "changed": tokens(*changed)}
        steps.append({"agent": type(session).__name__, "step": name} | figures)

    for shape in Codex, ClaudeCode, OpenCode:
        agent = shape.__name__
        session = shape(f"{agent}-1", "/orchard", histories.get(agent))
        if not session.history:
            session.say("List the files.")
            session.send(must_call=True)
            session.answer_call(text := "log.txt lamp.txt")
            step("tool result", session, text)
            session.say(text := "Which is older?")
            step("second turn", session, text)
            histories[agent] = session.history
            continue
        session.say(text := "And which is longer?")
        step("restart", session, text)
        session = shape(f"{agent}-2", "/orchard")
        session.say(text := "Count the ships.")
        step("new session", session, text, session.after_task())
        session = shape(f"{agent}-3", "/harbour")
        session.say(text := "Find the keeper.")
        step("another folder", session, session.after_folder(), text)
    print(json.dumps({"steps": steps, "histories": histories}))


if __name__ == "__main__":
    main()
