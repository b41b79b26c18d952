"""Times a saved conversation's next token after a kill of the server and of SGLang, against the
same prompt when it is cold, and when SGLang itself has the saved part:
`python -m bench.sglang_restore BINARY -- SERVER_FLAG...`."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from random import Random

from .lab import timed
from .process import Json, Process, expect, program

CHAT = "/v1/chat/completions"
# For the writes behind a reply.
REST_SECONDS = 0.5
TEXT = "the ship left harbour before dawn and nobody on board spoke of weather or cargo"


def message(seed: int, words: int) -> Json:
    return {"role": "user", "content": " ".join(Random(seed).choices(TEXT.split(), k=words))}


def chat(server: Process, messages: list[Json], **fields: object) -> tuple[float, Json]:
    body = {"messages": messages, "temperature": 0, "max_tokens": 8, "ignore_eos": True} | fields
    began = time.perf_counter()
    reply = server.call(CHAT, body)
    return time.perf_counter() - began, reply


def flush(server: Process) -> None:
    time.sleep(REST_SECONDS)
    server.call("/flush_cache", {})


def words_for(server: Process, tokens: int) -> int:
    sample = server.call("/tokenize", {"prompt": message(0, 1000)["content"]})
    return tokens * 1000 // int(sample["count"])


def measure(server: Process, tokens: int, runs: int) -> Json:
    server.start()
    words = words_for(server, tokens)
    saved = []
    for run in range(runs):
        history = [message(run, words)]
        _, reply = chat(server, history, conversation_id=f"saved-{run}")
        server.call("/save_snapshot", {"conversation_id": f"saved-{run}"})
        history += [reply["choices"][0]["message"], message(run, 12)]
        _, expected = chat(server, history, conversation_id=f"live-{run}", store=False)
        saved.append((history, reply["usage"]["total_tokens"], expected["choices"]))

    assert server.child
    server.child.kill()
    server.start()
    # SGLang's first pass is slow, and the server has read its latest conversations into RAM.
    chat(server, [message(runs, 12)])
    flush(server)
    restored, cold, resident, loading = [], [], [], []
    for run, (history, length, expected) in enumerate(saved):
        name = f"saved-{run}"
        seconds, reply = chat(server, history, conversation_id=name, max_tokens=1)
        restored.append(seconds)
        reuse = reply["reuse"]
        expect("the reuse", (reuse["source"], reuse["reused_tokens"]), ("disk", length - 1))
        cold.append(chat(server, history, reuse="off", store=False, max_tokens=1)[0])
        # The restored state again, without what SGLang has computed since.
        flush(server)
        turn = {"conversation_id": name, "turn_number": 1}
        loading.append(timed(server.call, "/restore_snapshot", turn))
        resident.append(chat(server, history, store=False, max_tokens=1)[0])
        flush(server)
        server.call("/restore_snapshot", turn)
        _, reply = chat(server, history[-1:], conversation_id=name, history="append")
        expect("the greedy reply", reply["choices"], expected)
    return {
        "saved_tokens": saved[0][1],
        "computed_tokens": reuse["computed_tokens"],
        "cold_seconds": cold,
        "restored_seconds": restored,
        "resident_seconds": resident,
        "loading_seconds": loading,
        "ratio": statistics.median(cold) / statistics.median(restored),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=program)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("flags", nargs="+", help="of `snapserve serve`")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        command = [str(options.binary), "serve", "--snapshot-dir", str(store), *options.flags]
        server = Process("snapserve", command, store)
        try:
            print(json.dumps(measure(server, options.tokens, options.runs)))
        finally:
            server.stop()


main()
