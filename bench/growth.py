"""What a growing store costs. The models are small, so that the store is all that is measured."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .lab import Lab, Samples, Trial, interleave, timed
from .process import expect
from .servers import Conversation, Ours

MIB = 1 << 20
RAM_TIER_BYTES = 64 * MIB
TURNS = 100
CLIENTS = 4


def own_memory(server: Ours) -> int:
    """Without the worker, which is the engine, and the shared memory that states pass through."""
    return 1024 * (server.counter("status", "RssAnon") + server.counter("status", "RssFile"))


def memory(lab: Lab, conversations: int) -> Samples:
    """The server's memory after some conversations of 4 MB each, and after ten times as many."""
    server = lab.ours_small(heads=64)
    server.start("--max-warm-memory-gb", str(RAM_TIER_BYTES / (1 << 30)))
    made: list[Conversation] = []
    samples: Samples = {"beyond budget": [], "store": []}
    for count in conversations, 10 * conversations:
        while len(made) < count:
            name, prompt = f"talk-{len(made)}", lab.tokens(256, below=1024)
            request = server.request_for(name, prompt, 1) | {"reuse": "off"}
            made.append(
                Conversation(name, prompt + server.call("/generate", request)["output_ids"])
            )
            server.save(name, 0)
            server.load(lab.random.choice(made), 0)
        samples["beyond budget"].append(own_memory(server) - RAM_TIER_BYTES)
        samples["store"].append(sum(path.stat().st_size for path in server.folder.rglob("*")))
    return samples


def fill(lab: Lab, server: Ours, snapshots: int) -> None:
    """Conversations of a hundred turns, each turn a listed snapshot of a state of its own."""

    def converse(index: int) -> None:
        for turn in range(TURNS):
            request = server.request_for(f"talk-{index}", lab.tokens(4, below=1024), 1)
            server.call("/generate", request | {"turn_number": turn, "reuse": "off"})

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(converse, range(snapshots // TURNS)))


def scale(lab: Lab, counts: list[int], rounds: int) -> Samples:
    flags = ["--snapshot-retention-count", str(TURNS), "--no-enable-memory-tiers"]
    servers = {count: lab.ours_small(1, f"store-{count}") for count in [0, *counts]}
    for count, server in servers.items():
        server.start(*flags)
        fill(lab, server, count)
        server.stop()

    def start(server: Ours) -> float:
        server.stop()
        return server.start(*flags[:2])

    samples = interleave({f"{n}/start": partial(start, it) for n, it in servers.items()}, 3)

    def pick(count: int) -> dict[str, object]:
        name = f"talk-{lab.random.randrange(count // TURNS)}"
        return {"conversation_id": name, "turn_number": lab.random.randrange(TURNS)}

    def listing(count: int) -> float:
        call = partial(servers[count].call, "/list_snapshots", pick(count))
        return timed(lambda: expect("a listing's length", len(call()["snapshots"]), TURNS))

    def restore(count: int) -> float:
        call = partial(servers[count].call, "/restore_snapshot", pick(count))
        return timed(lambda: expect("a restored length", call()["token_count"], 5))

    def save(count: int) -> float:
        name = f"saved-{next(serial)}"
        servers[count].call("/generate", servers[count].request_for(name, lab.tokens(4, 1024), 1))
        return timed(servers[count].save, name, 0)

    serial = itertools.count()
    trials: dict[str, Trial] = {}
    for count in counts:
        servers[count].start(*flags)
        expect("the count of snapshots", servers[count].call("/snapshot_stats")["snapshots"], count)
        trials |= {f"{count}/{it.__name__}": partial(it, count) for it in (listing, restore, save)}
    samples |= interleave(trials, rounds)
    return samples | {f"{count}/memory": [own_memory(servers[count])] for count in counts}
