"""Streams, and several conversations at once. They all branch from one saved conversation."""

import itertools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

from .lab import Samples, Trial, interleave, rest, timed
from .process import expect
from .servers import SLOTS, Conversation, Peer, Server
from .turns import NEW_TOKENS, Arena

STREAM_TOKENS = 64
REPLY_TOKENS = 16
GAP_TOKENS = 150
PAUSE_SECONDS = 0.1


def streams(arena: Arena, start: Conversation, count: int, rounds: int) -> Samples:
    """Tokens a second, from the first token of any stream to the end of the last. Without drafts,
    since the replies of random weights repeat themselves.
    """

    def trial(server: Server) -> float:
        def speak(slot: int) -> list[float]:
            prompt = start.tokens[:-1] + arena.lab.tokens(2)
            return server.speak(f"stream-{slot}", prompt, 2, STREAM_TOKENS, slot)

        # snapserve's slots hold the conversation from the round before.
        if isinstance(server, Peer):
            server.vacate()
            for slot in range(count):
                server.load(start, slot)
        with ThreadPoolExecutor(count) as pool:
            times = list(itertools.chain(*pool.map(speak, range(count))))
        return count * (STREAM_TOKENS - 1) / (max(times) - min(times))

    arena.ours.start("--max-running-requests", str(SLOTS), "--no-speculation")
    trial(arena.ours)
    trials: dict[str, Trial] = {server.name: partial(trial, server) for server in arena.servers}
    return interleave(trials, rounds, warm_up=0)


def take_turn(
    arena: Arena, server: Server, before: Conversation, slot: int, reply: int, save: bool = True
) -> Conversation:
    """Brings a conversation back, answers it and saves it. snapserve restores by itself."""
    if isinstance(server, Peer):
        server.load(before, slot)
    prompt = before.tokens + arena.lab.tokens(NEW_TOKENS)
    answer = server.complete(before.name, prompt, NEW_TOKENS + 1, reply, slot)
    if save:
        server.save(before.name, slot)
    return Conversation(before.name, prompt + answer)


def branches(
    arena: Arena, server: Server, start: Conversation, name: str, count: int
) -> list[Conversation]:
    """On snapserve each takes a turn, so that no slot holds what another one needs."""
    forks = [arena.lab.branch(server, start, f"{name}-{index}") for index in range(count)]
    if isinstance(server, Peer):
        return forks
    return [take_turn(arena, server, fork, 0, 1) for fork in forks]


def sixteen(arena: Arena, start: Conversation, rounds: int, save: bool = True) -> Samples:
    """Turns a second. Two clients go round eight conversations each, on two slots."""
    for build in arena.builds:
        build.start("--max-running-requests", "2")

    def trial(server: Server, conversations: list[Conversation]) -> float:
        def client(slot: int) -> None:
            for index in range(slot, len(conversations), 2):
                conversations[index] = take_turn(
                    arena, server, conversations[index], slot, REPLY_TOKENS, save
                )

        server.vacate()
        with ThreadPoolExecutor(2) as pool:
            return len(conversations) / timed(lambda: list(pool.map(client, range(2))))

    trials: dict[str, Trial] = {
        server.name: partial(trial, server, branches(arena, server, start, "crowd", 16))
        for server in arena.servers
    }
    return interleave(trials, rounds, warm_up=0)


def gaps(arena: Arena, start: Conversation, rounds: int) -> Samples:
    """The gaps between a stream's tokens, while another client does something else or nothing."""
    server = arena.ours
    server.start("--max-running-requests", "2", "--no-speculation")
    others = branches(arena, server, start, "other", 3)
    samples: Samples = defaultdict(list)
    visits = itertools.count()

    def disturb(activity: str, done: Event) -> None:
        while activity != "alone" and not done.wait(PAUSE_SECONDS):
            other = others.pop(0)
            if activity == "turns":
                other = take_turn(arena, server, other, 1, reply=1)
            else:
                expect("a slot's holding it already", server.load(other, 1) == "resident", False)
                server.save(other.name, 1, copy=f"copy-{next(visits)}")
            others.append(other)

    for activity in ["alone", "restores", "turns"] * rounds:
        server.load(start, 0)
        prompt, done = start.tokens[:-1] + arena.lab.tokens(2), Event()
        with ThreadPoolExecutor(1) as pool:
            disturbance = pool.submit(disturb, activity, done)
            try:
                times = server.speak("stream", prompt, 2, GAP_TOKENS, 0)
            finally:
                done.set()
            disturbance.result()
        samples[activity] += [later - earlier for earlier, later in itertools.pairwise(times)]
        rest()
    return samples
