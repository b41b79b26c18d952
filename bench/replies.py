"""Checks calls and schemas on trained models, which are too large for the test suite.

SmolLM2-1.7B calls a tool and uses its result, through each API. SmolLM2-135M then shows what a
schema costs: its passes are short, so the grammar's share is at its largest.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from .lab import DEV_CACHE, SMOLLM2, SNAPSERVE, Lab, interleave
from .page import table
from .process import Failure, Json, Process, expect, program

CALLER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CHAT = "/v1/chat/completions"
LEAST_SPEED = 0.9

QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}
RESULT = '{"city": "Oslo", "temperature": "17 degrees"}'
# The model was trained to call, and not to go on from a result. Unasked, it calls again.
FOLLOW_UP = {"role": "user", "content": "Tell me the result in one sentence."}
TOOL = {"name": "get_temperature", "description": "Gives the current temperature in a city."}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0},
        "role": {"enum": ["author", "editor", "reader"]},
        "born": {"type": "string", "format": "date"},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "born", "hobbies"],
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 8}


@dataclass(frozen=True)
class Exchange:
    name: str
    arguments: Json
    answer: str


def through_chat(server: Process) -> Exchange:
    tools = [{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}]

    def ask(*messages: Json) -> Json:
        body = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": 100}
        message: Json = server.call(CHAT, body)["choices"][0]["message"]
        return message

    first = ask(QUESTION)
    call = only_call(first.get("tool_calls") or [], first)
    result = {"role": "tool", "tool_call_id": call["id"], "content": RESULT}
    last = ask(QUESTION, first, result, FOLLOW_UP)
    function = call["function"]
    return Exchange(function["name"], json.loads(function["arguments"]), last["content"] or "")


def through_responses(server: Process) -> Exchange:
    tools = [TOOL | {"type": "function", "parameters": PARAMETERS}]

    def ask(previous: str | None, *items: Json) -> Json:
        body = {"input": items, "tools": tools, "temperature": 0, "max_output_tokens": 100}
        return server.call("/v1/responses", body | {"previous_response_id": previous})

    first = ask(None, QUESTION)
    call = only_call([it for it in first["output"] if it["type"] == "function_call"], first)
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT}
    last = ask(first["id"], result, FOLLOW_UP)["output"]
    answer = "".join(item["content"][0]["text"] for item in last if item["type"] == "message")
    return Exchange(call["name"], json.loads(call["arguments"]), answer)


def through_messages(server: Process) -> Exchange:
    tools = [TOOL | {"input_schema": PARAMETERS}]

    def ask(*messages: Json) -> list[Json]:
        body = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": 100}
        return list(server.call("/v1/messages", body)["content"])

    first = ask(QUESTION)
    call = only_call([block for block in first if block["type"] == "tool_use"], first)
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": RESULT}
    turns = {"role": "assistant", "content": first}, {"role": "user", "content": [result]}
    last = ask(QUESTION, *turns, FOLLOW_UP)
    return Exchange(call["name"], call["input"], "".join(block.get("text", "") for block in last))


def only_call(calls: list[Json], reply: object) -> Json:
    expect(f"the number of calls in {reply}", len(calls), 1)
    return calls[0]


def check_calls(server: Process) -> str:
    rows = []
    apis = {"Chat": through_chat, "Responses": through_responses, "Messages": through_messages}
    for api, exchange in apis.items():
        found = exchange(server)
        expect(f"{api}: the call", (found.name, found.arguments), (TOOL["name"], {"city": "Oslo"}))
        if "17" not in found.answer:
            raise Failure(f"{api}: the answer {found.answer!r} does not use the result")
        rows.append([api, f"{found.name}({found.arguments})", found.answer])
    return table(["API", "Call", "Answer"], rows)


def check_speed(server: Process) -> str:
    def trial(fields: Json) -> Callable[[], float]:
        question = {"role": "user", "content": "Invent eight people, and list them as JSON."}
        body = {"messages": [question], "max_tokens": 200, "seed": 1, "ignore_eos": True} | fields
        return lambda: float(server.call(CHAT, body)["timings"]["predicted_per_second"])

    shaped = {"response_format": {"type": "json_schema", "json_schema": {"schema": PEOPLE}}}
    speeds = interleave({"Free": trial({}), "Under a schema": trial(shaped)}, rounds=9)
    # Round by round, so that a machine whose load changes affects both alike.
    share = statistics.median(held / free for free, held in zip(*speeds.values(), strict=True))
    rows = [[name, f"{statistics.median(found):.1f}"] for name, found in speeds.items()]
    result = table(["Reply", "Tokens a second"], [*rows, ["Share kept", f"{share:.0%}"]])
    if share < LEAST_SPEED:
        raise Failure(f"a schema costs too much:\n{result}")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-replies", description=__doc__)
    parser.add_argument("--snapserve", type=program, default=SNAPSERVE)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", choices=["calls", "speed"])
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        # Apart from the benchmarks' models, which take the newest conversion for the small one.
        cache = DEV_CACHE / "bench/trained"
        lab = Lab(options.snapserve, options.threads, cache, Path(folder, "stores"))
        for name, check in {"calls": check_calls, "speed": check_speed}.items():
            if options.only in (None, name):
                with lab.experiment():
                    server = lab.ours(CALLER if name == "calls" else SMOLLM2)
                    server.start("--max-running-requests", "1", "--no-speculation")
                    print(check(server), end="\n\n", flush=True)


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"check-replies: {failure}")
