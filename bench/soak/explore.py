"""A short run of one explorer, as the tests make it: `python -m bench.soak.explore BINARY MODEL
FOLDER SEED CALLS KILLED [FLAG...]`. The server is killed during that share of the calls, and comes
back with other limits."""

import json
import sys
from pathlib import Path
from random import Random
from threading import Timer

from ..process import Process
from .caller import Caller, Replica
from .explorer import Explorer

RETENTION, KILL_WITHIN_SECONDS = 3, 0.03
FLAGS = ["--threads", "1", "--context-length", "1024", "--max-running-requests", "2"]
FLAGS += ["--snapshot-retention-count", str(RETENTION)]
AMPLE: list[str] = []
# Computed state is evicted at once.
COLD = [
    "--conversation-cold-retention",
    "0.01",
    "--tier-cleanup-interval",
    "0.05",
    "--max-warm-memory-gb",
    "0",
]
FULL = ["--max-disk-gb", "0.001"]


def explore(server: Process, seed: int, calls: int, killed: float) -> dict[str, int]:
    replica, faults = Replica(server), Random(seed)
    server.start(*FLAGS)
    replica.up.set()
    explorer = Explorer("tree", Caller(None, [replica], Random(seed)), RETENTION, server.folder)

    def kill(limits: list[str]) -> None:
        assert server.child
        replica.up.clear()
        server.child.kill()
        server.start(*FLAGS, *limits)
        explorer.tally["kills"] += 1
        replica.up.set()

    limits = AMPLE
    for _ in range(calls):
        if faults.random() > killed:
            explorer.is_cautious = limits == FULL
            explorer.act()
            continue
        limits = faults.choice([AMPLE, AMPLE, COLD, FULL])
        killer = Timer(faults.uniform(0, KILL_WITHIN_SECONDS), kill, [limits])
        killer.start()
        explorer.is_cautious = True
        try:
            explorer.act()
        finally:
            killer.join()
    explorer.finish()
    return explorer.tally


def main() -> None:
    binary, model, folder, seed, calls, killed, *flags = sys.argv[1:]
    command = [binary, "serve", "--model-path", model, "--snapshot-dir", f"{folder}/store"]
    command += ["--model-cache-dir", f"{folder}/models", *flags]
    server = Process("snapserve", command, Path(folder) / "store")
    try:
        print(json.dumps(explore(server, int(seed), int(calls), float(killed))))
    finally:
        server.stop()


main()
