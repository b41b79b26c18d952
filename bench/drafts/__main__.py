"""Times replies with drafts, without them, and on the peers. Every figure is a ratio in one run."""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ..lab import DEV_CACHE, SNAPSERVE, Lab, interleave
from ..page import table
from ..process import Failure, Json, Process, expect, program
from . import traces
from .tasks import EDITS, QUESTIONS

CHAT = "/v1/chat/completions"
# Each at its fastest, with its own drafts and without.
IK_FLAGS = {"ik_llama.cpp": ["-rtr"], "with suffix": ["-rtr", "--spec-type", "suffix"]}
LLAMA_FLAGS = {"llama-server with drafts": ["--spec-default"]}


def ask(server: Process, question: str, **fields: object) -> Json:
    messages = [{"role": "user", "content": question}]
    return server.call(CHAT, {"messages": messages, "temperature": 0} | fields)


def token_ms(reply: Json) -> float:
    """The first token comes with the prompt."""
    return float(reply["timings"]["predicted_ms"] / (reply["timings"]["predicted_n"] - 1))


def pair(lab: Lab, model: Path) -> tuple[Process, Process]:
    """snapserve with drafts, and without."""
    drafting, plain = lab.ours(model, "drafting"), lab.ours(model, "plain")
    drafting.start()
    plain.start("--no-speculation")
    return drafting, plain


def start_peers(lab: Lab) -> list[Process]:
    peers = []
    for binary, settings in [(lab.ik_server, IK_FLAGS), (lab.llama_server, LLAMA_FLAGS)]:
        for name, flags in settings.items() if binary else []:
            command = [str(binary), "--model", str(lab.smollm2_q4_k_m), "--ctx-size", "2048"]
            peer = Process(name, [*command, "--threads", str(lab.threads)], lab.scratch / name)
            lab.running.callback(peer.stop)
            peer.start("--log-disable", *flags)
            peers.append(peer)
    if not peers:
        raise Failure("give --ik-server or --llama-server")
    return peers


def against_peers(lab: Lab) -> str:
    """Each task is asked once, since a server that has seen its reply may copy that."""
    chats = {f"Open chat {number}": text for number, text in enumerate(QUESTIONS[:3], 1)}
    rows = []
    with lab.experiment():
        peers = start_peers(lab)
        servers = [*pair(lab, lab.smollm2_q4_k_m), *peers]
        for server in servers:
            ask(server, "Hello", max_tokens=4)
        for name, task in (EDITS | chats).items():
            fields = {"max_tokens": 300 if name in EDITS else 80, "reuse": "off"}
            times = [token_ms(ask(server, task, **fields)) for server in servers]
            lead = min(times[2:]) / times[0]
            rows.append([name, *(f"{ms:.1f}" for ms in times), f"{lead:.2f}"])
    names = [peer.name for peer in peers]
    return table(["ms a token", "snapserve", "without drafts", *names, "Lead"], rows)


def gain(servers: tuple[Process, Process], trial: Callable[[Process], float], rounds: int) -> str:
    """How many times as fast the first is, taken round by round."""
    times = interleave({server.folder.name: partial(trial, server) for server in servers}, rounds)
    ratios = [plain / drafting for drafting, plain in zip(*times.values(), strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def again(lab: Lab) -> str:
    """A stored turn is answered again, after a restart."""
    rows = []
    models = {"SmolLM2-1.7B": lab.smollm2_q4_k_m, "Granite": lab.hybrid, "Qwen3.5": lab.qwen35}
    for (name, model), temperature in itertools.product(models.items(), [0, 1]):
        with lab.experiment():
            servers = pair(lab, model)
            fields = {"temperature": temperature, "seed": 1, "max_tokens": 128, "ignore_eos": True}
            stored = ask(servers[0], QUESTIONS[0], **fields)["choices"]
            servers[0].start()

            def trial(server: Process, fields: Json = fields, stored: Json = stored) -> float:
                reply = ask(server, QUESTIONS[0], **fields)
                expect("the reply", reply["choices"], stored)
                return token_ms(reply)

            rows.append([name, "seeded" if temperature else "greedy", gain(servers, trial, 2)])
    return table(["Answered again", "Sampling", "Times as fast"], rows)


def in_vain(lab: Lab) -> str:
    """Replies that have little to copy. Both servers get the same seeds, and so write the same."""

    def sampled(streams: int, length: int, **fields: object) -> Callable[[Process], float]:
        seeds: dict[int, itertools.count[int]] = {}

        def trial(server: Process) -> float:
            seed = next(seeds.setdefault(server.port, itertools.count()))
            body = fields | {"seed": seed, "max_tokens": length, "ignore_eos": True, "reuse": "off"}
            with ThreadPoolExecutor(streams) as pool:
                began = time.perf_counter()
                list(pool.map(lambda question: ask(server, question, **body), QUESTIONS[-streams:]))
                return time.perf_counter() - began

        return trial

    rows = []
    with lab.experiment():
        servers = pair(lab, lab.smollm2_q4_k_m)
        rows.append(["Noise", gain(servers, sampled(1, 48, temperature=3, top_k=50), 11)])
        rows.append(["Four open chats", gain(servers, sampled(4, 48, temperature=1), 9)])
    with lab.experiment():
        # Random weights choose evenly among these, so every match misleads.
        bias = {str(token): 100 for token in range(1000, 1040)}
        trial = sampled(1, 200, temperature=1, logit_bias=bias)
        rows.append(["Noise, on experts", gain(pair(lab, lab.experts), trial, 15)])
    return table(["Reply", "Times as fast"], rows)


def on_traces(lab: Lab, sessions: list[Path]) -> str:
    if not sessions:
        raise Failure("give --traces")
    with lab.experiment():
        return traces.replay(*pair(lab, lab.smollm2_q4_k_m), sessions)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-drafts", description=__doc__)
    parser.add_argument("experiment", choices=["peers", "again", "in-vain", "traces"])
    parser.add_argument("--snapserve", type=program, default=SNAPSERVE)
    parser.add_argument("--ik-server", type=program)
    parser.add_argument("--llama-server", type=program, help="with llama-quantize beside it")
    parser.add_argument("--traces", type=Path, nargs="*", help="a JSONL file for each session")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=DEV_CACHE / "bench")
    given = parser.parse_args()
    lab = Lab(
        snapserve=given.snapserve,
        llama_server=given.llama_server,
        ik_server=given.ik_server,
        threads=given.threads,
        cache=given.folder / "models",
        scratch=given.folder / "stores",
    )
    experiments: dict[str, Callable[[Lab], str]] = {
        "peers": against_peers,
        "again": again,
        "in-vain": in_vain,
        "traces": partial(on_traces, sessions=given.traces),
    }
    print(experiments[given.experiment](lab))


try:
    main()
except Failure as failure:
    sys.exit(f"bench-drafts: {failure}")
