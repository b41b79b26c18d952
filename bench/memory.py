"""How the cache's memory follows use, and what keeping a turn costs as a conversation grows."""

import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .lab import Lab, Samples, interleave, rest, timed
from .process import Failure, counter, expect
from .servers import Ours
from .turns import NEW_TOKENS

MIB = 1 << 20
LONG_CONTEXT = ("--context-length", "16384")


def beyond_weights(server: Ours) -> float:
    """The MiB of server and worker that no file backs. Shared pages count once."""
    assert server.child
    tasks = Path(f"/proc/{server.child.pid}/task").glob("*/children")
    pids = [server.child.pid, *(int(pid) for task in tasks for pid in task.read_text().split())]
    kinds = "Pss_Anon", "Pss_Shmem"
    return sum(counter(pid, "smaps_rollup", kind) for pid in pids for kind in kinds) / 1024


def footprint(lab: Lab, model: Path, tokens: int) -> Samples:
    """Four idle slots, and then one conversation, without a RAM tier."""
    server = lab.ours(model)
    server.start(*LONG_CONTEXT, "--no-enable-memory-tiers")
    idle = beyond_weights(server)
    server.complete("one", lab.tokens(tokens), tokens, 1, 0)
    server.save("one", 0)
    rest()
    added = beyond_weights(server) - idle
    state = server.call("/get_snapshot_info", {"conversation_id": "one"})["size_bytes"] / MIB
    server.stop()
    return {"idle (MiB)": [idle], "added (MiB)": [added], "added, to the state": [added / state]}


def keeping(lab: Lab, model: Path, lengths: tuple[int, int], rounds: int) -> Samples:
    """An append's time outside forward passes, in a short and in a long conversation."""
    server, trace = lab.ours(model), lab.scratch / "trace"
    publisher = {"DYN_FPM_OUTPUT_PATH": str(trace), "DYN_FORWARDPASS_METRIC_PORT": "0"}
    server.environment = os.environ | publisher
    server.start("--context-length", str(lengths[1] + 1000), "--fpm-trace")
    talks = {str(length): length for length in lengths}
    for name, length in talks.items():
        server.complete(name, lab.tokens(length), length, 1, 0)
        server.save(name, 0)
    with next(trace.iterdir()).open() as passes:

        def trial(name: str) -> float:
            request = server.request_for(name, lab.tokens(NEW_TOKENS - 1), 1) | {
                "history": "append"
            }
            passes.read()
            seconds = timed(lambda: server.check(server.call("/generate", request), NEW_TOKENS, 1))
            rest()
            in_model = sum(float(json.loads(line)["wall_time"]) for line in passes)
            if not in_model:
                raise Failure("the trace has no forward pass of this turn")
            return seconds - in_model

        samples = interleave({name: partial(trial, name) for name in talks}, rounds)
    short, long = map(statistics.median, samples.values())
    return samples | {"ratio": [long / short]}


def capped(lab: Lab, cgroup: Path, conversations: int, tokens: int) -> Samples:
    """Conversations at once, of three turns each, on a server that goes by its cgroup."""
    server = lab.ours(lab.small(heads=64))
    enter = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
    server.command = ["sh", "-c", enter, str(cgroup), *server.command]
    server.start()
    prompts = {f"talk-{at}": lab.tokens(tokens, below=1024) for at in range(conversations)}

    def converse(name: str) -> int:
        prompt, computed = prompts[name], tokens
        for _ in range(3):
            prompt += server.complete(name, prompt, computed, 16, 0) + lab.tokens(NEW_TOKENS, 1024)
            computed = NEW_TOKENS + 1
        return int(server.call("/get_snapshot_info", {"conversation_id": name})["size_bytes"])

    began = time.perf_counter()
    with ThreadPoolExecutor(conversations) as pool:
        states = sum(pool.map(converse, prompts))
    seconds = time.perf_counter() - began
    files = [cgroup / name for name in ("memory.events", "memory.oom_control")]
    events = next(file for file in files if file.exists()).read_text().split()
    expect("the count of processes killed", events[events.index("oom_kill") + 1], "0")
    return {"states (MiB)": [states / MIB], "seconds": [seconds]}
