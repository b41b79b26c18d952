"""What a turn costs on a model that cannot rewind: in bytes written, in time and in memory."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from .growth import MIB
from .lab import ROOT, SETTLING_SECONDS, Lab, Samples, interleave, rest, timed
from .process import Failure, expect
from .servers import Ours
from .turns import NEW_TOKENS, ONE_SLOT

TURNS = 20
REPLY_TOKENS = 16
# The vocabulary of `tests/python/architectures.py` has this many plain tokens.
BYTE_TOKENS = range(256)


def gemma_cache(lab: Lab, size: str) -> Path:
    """Narrow layers around the cache of a Gemma 4."""

    def write(path: Path, _donor: Path) -> None:
        script = ROOT / "tests/python/architectures.py"
        subprocess.run([sys.executable, script, path.stem, path], check=True)

    return lab.written(f"gemma4-{size}-cache", write)


def stored_bytes(server: Ours) -> int:
    files = (file for file in server.folder.rglob("*") if file.name != "ballast")
    return sum(file.stat().st_size for file in files if file.is_file())


def state_bytes(server: Ours, name: str) -> int:
    return int(server.call("/get_snapshot_info", {"conversation_id": name})["size_bytes"])


def bytes_a_turn(lab: Lab, model: Path, tokens: int) -> float:
    """What short turns and an orderly stop add to the store, after a saved prompt. Nothing is
    evicted or deleted meanwhile, so that is all that they wrote but the index's log."""
    server = lab.ours(model, model.stem)
    server.start(*ONE_SLOT)
    prompt = lab.random.choices(BYTE_TOKENS, k=tokens)
    prompt += server.complete("chat", prompt, tokens, 1, 0)
    server.save("chat", 0)
    server.call("/flush_cache", {})
    before = stored_bytes(server)
    for _ in range(TURNS):
        prompt += lab.random.choices(BYTE_TOKENS, k=NEW_TOKENS)
        prompt += server.complete("chat", prompt, NEW_TOKENS + 1, REPLY_TOKENS, 0)
        rest()
    server.stop()
    written = stored_bytes(server) - before

    # It fails unless only the new tokens are computed.
    server.start(*ONE_SLOT)
    server.complete("chat", [*prompt, 0], 2, 1, 0)
    server.stop()
    return written / TURNS


def hybrid_turns(lab: Lab, model: Path) -> Samples:
    return {"MB a turn": [bytes_a_turn(lab, model, 2000) / 1e6]}


def rows_bytes(lab: Lab, model: Path, tokens: int) -> int:
    """The state of a prompt so short that its window has every row."""
    server = lab.ours(model, "rows")
    server.start(*ONE_SLOT)
    server.complete(model.stem, [0] * tokens, tokens, 1, 0)
    size = state_bytes(server, model.stem)
    server.stop()
    return size


def window_turns(lab: Lab) -> Samples:
    model = gemma_cache(lab, "26b")
    written = bytes_a_turn(lab, model, 1500)
    new_rows = rows_bytes(lab, model, NEW_TOKENS + REPLY_TOKENS)
    return {"MiB a turn": [written / MIB], "to its new rows": [written / new_rows]}


def window_memory(lab: Lab, tokens: int) -> Samples:
    """The least memory in which a server takes this context, going by its refusal of less."""
    server = lab.ours(gemma_cache(lab, "31b"))
    flags = "--context-length", str(tokens), "--no-enable-memory-tiers", "--max-memory-gb", "0.1"
    expect("the status of a launch without memory", server.launch(*flags).wait(), 1)
    needs = re.search(r"tokens needs (\d+) MiB", server.log.read_text())
    if not needs:
        raise Failure(f"the launch failed for another reason:\n{server.log.read_text()}")
    # Keys and values in half precision: 10 full layers of 4 heads, and 50 windows of 16.
    state = 4 * (10 * 4 * 512 * tokens + 50 * 16 * 256 * 1024) / MIB
    return {"reserved (MiB)": [int(needs[1])], "to the state": [int(needs[1]) / state]}


def ratios(samples: Samples, label: str, other: str) -> Samples:
    pairs = zip(samples[label], samples[other], strict=True)
    return samples | {"ratio": [first / second for first, second in pairs]}


def cold_prefill(lab: Lab, model: Path, tokens: int, rounds: int) -> Samples:
    """Against `store: false`, which takes no checkpoint and keeps no state."""
    server = lab.ours(model, model.stem)
    server.start("--context-length", str(tokens + 1), *ONE_SLOT)

    def trial(store: bool) -> float:
        request = server.request_for("long", lab.tokens(tokens), 1) | {"store": store}
        seconds = timed(lambda: server.check(server.call("/generate", request), tokens, 1))
        if store:
            # The save waits for the write, which must not slow the next trial.
            server.save("long", 0)
            rest(SETTLING_SECONDS)
        return seconds

    trials = {"kept": partial(trial, True), "unkept": partial(trial, False)}
    samples = ratios(interleave({**trials}, rounds), "kept", "unkept")
    size = state_bytes(server, "long")
    server.stop()
    return samples | {"state (MB)": [size / 1e6]}
