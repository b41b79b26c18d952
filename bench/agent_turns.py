"""What a coding agent's turn costs outside the model, as its history grows."""

import json
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

from .lab import Lab, Samples, interleave, rest, timed
from .passes import Passes
from .process import Failure, Json

TEMPLATE = Path(__file__).parent / "agents/template.jinja"
CHAT = "/v1/chat/completions"
INSTRUCTION_WORDS = 2500
RESULT_WORDS = 300
READ = {
    "name": "read",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
}


def tool_round(lab: Lab, number: int, words: int) -> list[Json]:
    function = {"name": "read", "arguments": json.dumps({"path": f"src/{number}.rs"})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": lab.prose(words)},
    ]


def agent_turn(lab: Lab, model: Path, lengths: tuple[int, int], rounds: int) -> Samples:
    """It sends its whole history each time, under a session's name and no conversation's."""
    server = replace(lab, threads=1).ours(model, model.stem)
    passes = Passes(server, lab.scratch / f"{model.stem}-trace")
    flags = ["--context-length", str(lengths[1] + 4000), "--chat-template", str(TEMPLATE)]
    server.start(*flags, "--fpm-trace")
    tools = [{"type": "function", "function": READ}]

    def history_of(length: int) -> list[Json]:
        history = [
            {"role": "system", "content": lab.prose(INSTRUCTION_WORDS)},
            {"role": "user", "content": "Describe this project."},
        ]
        chat = {"messages": history, "tools": tools}
        while server.call("/tokenize_chat", chat)["token_count"] < length:
            history += tool_round(lab, len(history), RESULT_WORDS)
        return history

    histories = {str(length): history_of(length) for length in lengths}

    def trial(name: str, is_first: bool = False) -> float:
        history = histories[name]
        history.append({"role": "user", "content": lab.prose(12)})
        request = {"messages": history, "tools": tools, "prompt_cache_key": name, "max_tokens": 1}
        body = json.dumps(request | {"temperature": 0, "ignore_eos": True}).encode()
        reply: Json = {}
        seconds = timed(lambda: reply.update(server.call(CHAT, body)))
        if not is_first and reply["reuse"]["computed_tokens"] > 64:
            raise Failure(f"an agent's turn was not reused: {reply['reuse']}")
        history.append(reply["choices"][0]["message"])
        rest()
        return seconds - passes.seconds()

    for name in histories:
        trial(name, is_first=True)
    samples = interleave({name: partial(trial, name) for name in histories}, rounds, warm_up=3)
    server.stop()
    short, long = map(statistics.median, samples.values())
    return samples | {"ratio": [long / short]}
