"""Sends every kind of item and block that the official packages define, and that Codex sends, in a
history. Each one's text must be in the chat that the model is given, or the reply must name it.

Reads {"url": ...} from standard input, and prints the kinds that it sent to each API.
"""

import collections.abc
import itertools
import json
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

import anthropic
import openai
import pydantic
import typing_extensions
from anthropic.types.beta import BetaContentBlockParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

# The fields whose values are meant for the model, and those that hold further kinds.
TEXTS = {"text", "content", "output", "input", "arguments", "thinking", "data", "refusal"}
TEXTS |= {"title", "context", "command", "commands", "diff", "path", "stdout", "stderr"}
NESTED = {"content", "output", "source", "operation", "tool_calls"}
ASSISTANT_BLOCKS = {"thinking", "redacted_thinking", "tool_use", "compaction", "fallback"}

NUMBERS = itertools.count()


def word() -> str:
    return f"Word{next(NUMBERS)}x"


def samples(kind: object, depth: int = 0) -> list[Any]:
    """A value of this type for each choice that it has."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return [value for choice in arguments for value in samples(choice, depth)]
    if origin is typing.Literal:
        return list(arguments[:1])
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[value] for value in samples(arguments[0], depth)]
    if origin is dict or kind is object:
        return [{"text": word()}]
    if typing_extensions.is_typeddict(kind):
        return objects(kind, depth) if depth < 5 else []
    return {str: [word()], int: [1], float: [1.0], bool: [False]}.get(kind, [])


def objects(kind: object, depth: int) -> list[dict[str, Any]]:
    hints = typing_extensions.get_type_hints(kind)
    marked = typing_extensions.get_type_hints(kind, include_extras=True)
    wanted = TEXTS | NESTED | {"type", "tools"}
    names = [name for name in hints if name in wanted or "Required[" in str(marked[name])]
    choices = {name: found for name in names if (found := samples(hints[name], depth + 1))}
    first = {name: values[0] for name, values in choices.items()}
    varied = [(name, values[1:]) for name, values in choices.items() if name in NESTED]
    return [first] + [first | {name: value} for name, values in varied for value in values]


def words(value: object, omitted: list[str], is_text: bool = False) -> Iterator[str]:
    """The words of `value` that have to reach the model."""
    if isinstance(value, dict) and value.get("type") not in omitted:
        for name, inner in value.items():
            # A summary only repeats the reasoning beside it.
            if name != "summary":
                yield from words(inner, omitted, name in TEXTS)
    elif isinstance(value, list):
        for inner in value:
            yield from words(inner, omitted, is_text)
    elif isinstance(value, str) and is_text:
        yield value


def codex_items() -> list[dict[str, Any]]:
    text = [{"type": "input_text", "text": word()}]
    hidden = [{"type": "encrypted_content", "encrypted_content": "gAAA"}]
    return [
        {"type": "agent_message", "author": "/root/a", "recipient": "/root", "content": text},
        {"type": "agent_message", "author": "/root/a", "recipient": "/root", "content": hidden},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"type": "compaction_summary", "encrypted_content": "gAAA"},
        {"type": "context_compaction"},
        {"type": "other"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAA"},
        {"type": "local_shell_call", "call_id": None, "action": {"command": [word()]}},
        {"type": "function_call_output", "name": "notes", "output": word()},
        {"role": "user", "content": [{"type": "input_audio", "audio_url": "data:,"}]},
    ]


def main(url: str) -> dict[str, list[str]]:
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    question: Any = {"role": "user", "content": "Hi"}
    sent: dict[str, set[str]] = collections.defaultdict(set)

    def check(api: str, sample: dict[str, Any], reply: pydantic.BaseModel) -> None:
        kind = sample.get("type", sample.get("role"))
        omitted = getattr(reply, "omitted_content", [])
        selector = {"conversation_id": reply.conversation_id, "head": True}
        stored = gpt.post(f"{url}/get_messages", body=selector, cast_to=object)
        shown = json.dumps([typing.cast(Any, stored).get(part) for part in ("messages", "tools")])
        expected = list(words(sample, omitted))
        assert all(text in shown for text in expected), (sample, shown, omitted)
        assert expected or omitted or kind == "additional_tools", (sample, shown)
        sent[api].add(kind)

    def own() -> dict[str, Any]:
        return {"model": "m", "extra_body": {"conversation_id": word()}}

    for item in samples(ResponseInputItemParam) + codex_items():
        # It names a stored item, and has no text of its own.
        if item.get("type") != "item_reference":
            history = [question, item, question]
            check(
                "responses", item, gpt.responses.create(input=history, max_output_tokens=1, **own())
            )
    for message in samples(ChatCompletionMessageParam):
        # The one stands for the other.
        if message.get("content"):
            message.pop("refusal", None)
        history = [question, message, question]
        check("chat", message, gpt.chat.completions.create(messages=history, max_tokens=1, **own()))
    for block in samples(BetaContentBlockParam):
        is_hosted = block["type"].endswith(("_tool_use", "_tool_result"))
        role = "assistant" if is_hosted or block["type"] in ASSISTANT_BLOCKS else "user"
        history = [question, {"role": role, "content": [block]}, question]
        check(
            "messages", block, claude.beta.messages.create(messages=history, max_tokens=1, **own())
        )
    return {api: sorted(kinds) for api, kinds in sent.items()}


if __name__ == "__main__":
    json.dump(main(json.load(sys.stdin)["url"]), sys.stdout)
