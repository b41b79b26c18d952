"""What keeping every turn costs. Each result is a ratio or a difference within its own run."""

import itertools
import statistics
import time
from dataclasses import replace
from functools import partial

from . import crowds
from .lab import Lab, Samples, interleave, rest, timed
from .passes import Passes
from .process import Failure, Json, expect
from .servers import Conversation, Ours
from .turns import NEW_TOKENS, ONE_SLOT, Arena

CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "ignore_eos": True}
APPEND_TOKENS = 16
# The idle conversations' states overfill the disk. The active clients' latest need under half.
SMALL_DISK_BYTES, IDLE_CONVERSATIONS = 20 << 20, 250


def compared(samples: Samples, other: str) -> Samples:
    """Adds each round's ratio and difference, in which a drift of the machine's speed cancels."""
    pairs = list(zip(samples["snapserve"], samples[other], strict=True))
    return samples | {
        "ratio": [ours / theirs for ours, theirs in pairs],
        "difference": [ours - theirs for ours, theirs in pairs],
    }


def named_turns(arena: Arena, start: Conversation, rounds: int) -> Samples:
    """A conversation that stays in its slot, and is never saved."""
    latest = {it.name: crowds.branches(arena, it, start, "named", 1)[0] for it in arena.builds}

    def trial(server: Ours) -> float:
        def turn() -> None:
            before = latest[server.name]
            latest[server.name] = crowds.take_turn(arena, server, before, 0, 1, save=False)

        return timed(turn)

    return interleave({it.name: partial(trial, it) for it in arena.builds}, rounds)


def resumed_turns(arena: Arena, start: Conversation, rounds: int) -> Samples:
    def trial(server: Ours) -> float:
        arena.stage(server, start, "disk")
        return timed(server.resume, start, arena.lab.tokens(NEW_TOKENS), "disk")

    for server in arena.builds:
        server.start(*ONE_SLOT, "--no-enable-memory-tiers")
    return interleave({it.name: partial(trial, it) for it in arena.builds}, rounds)


def long_conversation(lab: Lab, turns: int, rounds: int) -> Samples:
    """An append's time outside forward passes, early and late, and the index's bytes on the way."""
    # With the whole vocabulary, a short message and its template come to sixteen tokens.
    model = lab.tiny_hybrid(vocabulary=49_152)
    server = replace(lab, threads=1).ours(model)
    passes = Passes(server, lab.scratch / "trace")
    flags = ["--context-length", str(2 * APPEND_TOKENS * turns), "--max-running-requests", "2"]
    lengths = {"early": 0, "late": 0}

    def append(name: str) -> None:
        words = " ".join(lab.random.choices(["the", "of", "and", "to", "in", "is"], k=4))
        body: Json = {"conversation_id": name, "messages": [{"role": "user", "content": words}]}
        body |= {"history": "append" if lengths[name] else "full", "max_tokens": 1}
        computed = server.call(CHAT, body | GREEDY)["reuse"]["computed_tokens"]
        if lengths[name]:
            expect("an append's computed tokens", computed, APPEND_TOKENS)
        lengths[name] += 1

    samples: Samples = {}
    for count in turns // 4, turns // 2, turns:
        server.start(*flags)
        while lengths["late"] < count:
            append("late")
        # An orderly stop folds the index's log into the index.
        server.stop()
        files = server.folder.glob("index.sqlite*")
        samples[f"index at {count}"] = [sum(file.stat().st_size for file in files)]
    first, _, last = (sizes[0] for sizes in samples.values())
    samples["index for four times the turns"] = [last / first]

    server.start(*flags, "--fpm-trace")
    while lengths["early"] < 20 - rounds // 2 - 2:
        append("early")

    def trial(name: str) -> float:
        rest()
        passes.new_lines()
        seconds = timed(append, name)
        rest()
        return seconds - passes.seconds()

    samples |= interleave({name: partial(trial, name) for name in lengths}, rounds)
    late, early = (statistics.median(samples[name]) for name in ("late", "early"))
    page = partial(timed, server.call, "/list_turns", {"conversation_id": "late"})
    return samples | {"ratio": [late / early]} | interleave({"a page of turns": page}, rounds)


def changing_prompt(lab: Lab, counts: list[int]) -> Samples:
    """Stored bytes for each turn of a client that resends its history under a new system prompt.
    The context is short and the state is evicted, so that only the text counts."""
    server = replace(lab, threads=1).ours(lab.tiny_hybrid(vocabulary=49_152))
    flags = ["--context-length", "256", "--conversation-cold-retention", "0.01"]
    history: list[Json] = []
    samples: Samples = {}
    for count in counts:
        server.start(*flags, "--tier-cleanup-interval", "1")
        while len(history) < 2 * count:
            history.append({"role": "user", "content": lab.prose(20)})
            system = {"role": "system", "content": f"It is {len(history)} o'clock."}
            body = {"conversation_id": "c", "messages": [system, *history], "max_tokens": 1}
            reply = server.call(CHAT, body | GREEDY | {"truncation": "auto"})
            history.append(reply["choices"][0]["message"])
        time.sleep(3)
        server.stop()
        files = (server.folder / "objects").iterdir()
        samples[f"bytes a turn at {count}"] = [sum(file.stat().st_size for file in files) / count]
    return samples


def crowded_disk(lab: Lab, clients: int, follow_ups: int) -> Samples:
    """The share of anonymous clients' follow-ups that hit, on a disk full of idle conversations."""

    def chat(server: Ours, history: list[Json], name: str | None = None) -> Json:
        history.append({"role": "user", "content": lab.prose(4)})
        reply = server.call(
            CHAT, {"conversation_id": name, "messages": history, "max_tokens": 4} | GREEDY
        )
        history.append(reply["choices"][0]["message"])
        return reply

    def share(server: Ours) -> float:
        # Without a RAM tier, a hit shows what the disk has kept.
        server.start("--max-disk-gb", str(SMALL_DISK_BYTES / 2**30), "--no-enable-memory-tiers")
        for index in range(IDLE_CONVERSATIONS):
            chat(server, [], f"idle-{index}")
        if server.call("/snapshot_stats")["disk"]["used_bytes"] < 0.8 * SMALL_DISK_BYTES:
            raise Failure("the idle conversations did not fill the disk")
        histories: list[list[Json]] = [[] for _ in range(clients)]
        replies = [[chat(server, it) for it in histories] for _ in range(1 + follow_ups)]
        return statistics.mean(
            float(after["reuse"]["reused_tokens"] >= before["usage"]["prompt_tokens"])
            for earlier, later in itertools.pairwise(replies)
            for before, after in zip(earlier, later, strict=True)
        )

    return {server.name: [share(server)] for server in lab.builds(lab.tiny_hybrid())}
