"""Replays an agent's recorded replies through the server's own drafter, at measured costs.

A session has a line for each call, with its `timestamp`, `input` and `output`. Each input is the
one before and a tool's result. It leaves out the agent's replies, which a chat would have.
"""

import json
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from ..page import table
from ..process import Failure, Json, Process
from ..servers import Tokens

WIDTHS = [2, 3, 4, 6, 8, 12, 16, 24, 32]
ROUNDS = 7

# A prompt, the reply before it if that is no part of it, and its own reply.
Call = tuple[Tokens, Tokens, Tokens]


def calls(server: Process, session: Path, with_replies: bool) -> Iterator[Call]:
    def tokens(text: str) -> Tokens:
        return list(server.call("/tokenize", {"prompt": text})["tokens"])

    records = sorted(
        map(json.loads, session.read_text().splitlines()), key=lambda it: it["timestamp"]
    )
    chat: list[Json] = []
    last_input = last_output = ""
    for record in records:
        if with_replies:
            chat.append({"role": "user", "content": record["input"].removeprefix(last_input)})
        else:
            chat = [{"role": "user", "content": record["input"]}]
        prompt = server.call("/tokenize_chat", {"messages": chat})["token_ids"]
        sibling = [] if with_replies or not last_output else tokens(last_output)
        yield prompt, sibling, tokens(record["output"])
        last_input, last_output = record["input"], record["output"]
        chat.append({"role": "assistant", "content": last_output})


def costs(drafting: Process, plain: Process, prompt: Tokens) -> list[float]:
    """Of a pass of each width after `prompt`, against one of a single token, sampling included.

    The rest of a stored reply is guessed whole, so a limit on its length sets its one pass's width.
    """

    def generate(server: Process, prompt: Tokens, length: int, store: bool = False) -> Json:
        sampling = {"max_new_tokens": length, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "store": store}
        return server.call("/generate", body)

    def timings(server: Process, length: int) -> Json:
        return dict(generate(server, begun, length)["timings"])

    begun = prompt + generate(drafting, prompt, 100, store=True)["output_ids"][:64]
    generate(plain, begun, 1, store=True)
    ratios: dict[int, list[float]] = {width: [] for width in WIDTHS}
    for width in WIDTHS * ROUNDS:
        single = timings(plain, 3)["predicted_ms"] / 2
        wide = timings(drafting, width)
        if (wide["draft_n"], wide["draft_n_accepted"]) == (width - 1, width - 2):
            ratios[width].append(wide["predicted_ms"] / single)
    if unseen := [width for width in WIDTHS if not ratios[width]]:
        raise Failure(f"the server never chose a width of {unseen}")
    return [statistics.median(ratios[width]) for width in WIDTHS]


def replay(drafting: Process, plain: Process, sessions: list[Path]) -> str:
    histories = {
        name: [call for session in sessions for call in calls(plain, session, with_replies)]
        for name, with_replies in [("As a chat", True), ("Without earlier replies", False)]
    }
    prompts = sorted((prompt for prompt, _, _ in histories["As a chat"]), key=len)
    usual = prompts[len(prompts) // 2]
    measured = costs(drafting, plain, usual)
    rows = []
    with TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("replay.rs"), Path(folder, "replay")
        subprocess.run(["rustc", "--edition=2024", "-O", source, "-o", program], check=True)
        arguments = [f"{width}={cost}" for width, cost in zip(WIDTHS, measured, strict=True)]
        for name, history in histories.items():
            lines = "\n".join(" ".join(map(str, part)) for call in history for part in call)
            figures = subprocess.check_output([program, *arguments], input=lines, text=True)
            rows.append([name, *figures.split()])
    header = [f"Width, after {len(usual):,} tokens", *map(str, WIDTHS)]
    widths = table(header, [["Cost", *(f"{cost:.2f}" for cost in measured)]])
    return f"{widths}\n\n{table(['History', 'Tokens a pass', 'Times as fast'], rows)}"
