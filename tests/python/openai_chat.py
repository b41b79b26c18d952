"""A ten-turn conversation by the official openai package, with no field of ours.

Usage: openai_chat.py STYLE. Before each request it reads the server's address from a line of
standard input, so the test can restart the server in between. After each it prints a line of JSON:
the message that it added to the conversation, and the usage that the server reported.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

import openai

TURNS = 10
MAX_TOKENS = 24
SYSTEM = "You keep the log of a lighthouse. " * 8
TOOL = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "enum": ["Paris", "Oslo", "Lima"]},
            "unit": {"type": "string", "enum": ["celsius", "kelvin"]},
        },
        "required": ["city", "unit"],
        "additionalProperties": False,
    },
}

Usage = openai.types.CompletionUsage | openai.types.responses.ResponseUsage
Turns = Iterator[tuple[dict[str, str], Usage]]


def connect() -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{input()}/v1", api_key="unused", max_retries=0)


def question(turn: int) -> dict[str, str]:
    return {"role": "user", "content": f"What is the weather on day {turn}?"}


def plain() -> Turns:
    messages: list[Any] = [{"role": "system", "content": SYSTEM}]
    for turn in range(TURNS):
        messages.append(question(turn))
        reply = connect().chat.completions.create(
            model="default", messages=messages, max_tokens=MAX_TOKENS, seed=turn
        )
        messages.append(reply.choices[0].message)
        yield question(turn), reply.usage


def streaming() -> Turns:
    messages: list[Any] = [{"role": "system", "content": SYSTEM}]
    for turn in range(TURNS):
        messages.append(question(turn))
        client = connect()
        chunks = list(
            client.chat.completions.create(
                model="default",
                messages=messages,
                max_tokens=MAX_TOKENS,
                seed=turn,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
        text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        messages.append({"role": "assistant", "content": text})
        yield question(turn), chunks[-1].usage


def tools() -> Turns:
    """A call and an answer in turn. Random weights call a tool only when they must."""
    messages: list[Any] = [{"role": "system", "content": SYSTEM}]
    common: dict[str, Any] = {"model": "default", "tools": [{"type": "function", "function": TOOL}]}
    for turn in range(0, TURNS, 2):
        messages.append(question(turn))
        client = connect()
        with client.chat.completions.stream(
            messages=messages,
            tool_choice={"type": "function", "function": {"name": TOOL["name"]}},
            max_tokens=200,
            seed=turn,
            stream_options={"include_usage": True},
            **common,
        ) as stream:
            reply = stream.get_final_completion()
        [call] = reply.choices[0].message.tool_calls
        assert call.function.name == TOOL["name"], reply
        messages.append(reply.choices[0].message)
        yield question(turn), reply.usage

        city = json.loads(call.function.arguments)["city"]
        result = {"role": "tool", "tool_call_id": call.id, "content": f"Rain in {city}"}
        messages.append(result)
        reply = connect().chat.completions.create(
            messages=messages, max_tokens=MAX_TOKENS, seed=turn, **common
        )
        messages.append(reply.choices[0].message)
        yield result, reply.usage


def responses() -> Turns:
    previous: str | openai.Omit = openai.omit
    for turn in range(TURNS):
        reply = connect().responses.create(
            model="default",
            instructions=SYSTEM,
            input=[question(turn)],
            previous_response_id=previous,
            max_output_tokens=MAX_TOKENS,
            temperature=0,
        )
        previous = reply.id
        yield question(turn), reply.usage


if __name__ == "__main__":
    style = {each.__name__: each for each in (plain, streaming, tools, responses)}[sys.argv[1]]
    for added, usage in style():
        if isinstance(usage, openai.types.CompletionUsage):
            prompt, cached = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
        else:
            prompt, cached = usage.input_tokens, usage.input_tokens_details.cached_tokens
        report = {"added": added, "prompt": prompt, "cached": cached, "total": usage.total_tokens}
        print(json.dumps(report), flush=True)
