"""One model's passes, beside each peer in each of its settings. All figures are in seconds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path

from . import crowds
from .lab import SETTLING_SECONDS, Lab, Samples, Trial, interleave, rest, timed
from .passes import Passes
from .servers import SLOTS, Ours, Server
from .turns import NEW_TOKENS, Arena

SHORT = 64
PASS_WIDTHS = [1, 2, 4, 8, 16]
# A setting whose first prefill takes this many times the best peer's is not timed again.
HOPELESS = 1.3


@dataclass(frozen=True)
class Subject:
    title: str
    # Of its conversation, in tokens.
    length: int
    file: Callable[[Lab], Path]
    ik_loads_it: bool = True


SUBJECTS = {
    "1.7b": Subject("SmolLM2-1.7B, Q4_K_M", 1000, attrgetter("smollm2_q4_k_m")),
    "qwen35": Subject("Qwen3.5-0.8B, Q4_K_M", 2000, attrgetter("qwen35")),
    "qwen3": Subject("Qwen3-0.6B, IQ4_XS", 2000, attrgetter("qwen3")),
    "experts": Subject("Experts, MXFP4", 2000, attrgetter("experts")),
    "135m": Subject("SmolLM2-135M, F16", 4000, attrgetter("smollm2")),
    "granite": Subject("Granite 4 H 350M, Q4_K_M", 2000, attrgetter("hybrid"), ik_loads_it=False),
}


def measure(lab: Lab, name: str) -> Iterator[tuple[str, Samples]]:
    """Of a request, or between two tokens of a stream."""
    subject = SUBJECTS[name]
    settings = lab.settings(with_ik=subject.ik_loads_it)
    # The peers allocate their whole caches, and all their settings run at once.
    arena = Arena(lab, subject.file(lab), settings, context=subject.length + 1024)

    long, first = arena.prefill("long", subject.length)
    best = min(first[peer.name][0] for peer in arena.peers)

    def prefill(server: Server) -> float:
        server.vacate()
        prompt = lab.tokens(subject.length - 1)
        return timed(server.complete, "cold", prompt, len(prompt), 1, 0)

    contenders: list[Server] = [arena.ours]
    contenders += (peer for peer in arena.peers if first[peer.name][0] < HOPELESS * best)
    trials: dict[str, Trial] = {server.name: partial(prefill, server) for server in contenders}
    again = interleave(trials, 2, warm_up=0)
    yield f"{name}/prefill", {label: first[label] + again.get(label, []) for label in first}

    def turn(server: Server, tier: str) -> float:
        arena.stage(server, long, tier)
        seconds = timed(server.resume, long, lab.tokens(NEW_TOKENS), tier)
        rest(SETTLING_SECONDS if isinstance(server, Ours) else 0)
        return seconds

    trials = {peer.name: partial(turn, peer, "disk") for peer in arena.peers}
    trials["disk"] = partial(turn, arena.without_ram_tier(), "disk")
    trials["snapserve"] = partial(turn, arena.ours, "ram")
    trials["resident"] = partial(turn, arena.ours, "resident")
    arena.warm(long)
    yield f"{name}/turn", interleave(trials, 7)
    yield f"{name}/save", arena.saves(long, rounds=3)

    short = arena.prefill("short", SHORT)[0]
    for row, start, count, rounds in (
        ("short", short, 1, 3),
        ("long", long, 1, 1),
        ("streams", short, SLOTS, 1),
    ):
        rates = crowds.streams(arena, start, count, rounds)
        gaps = {label: [count / rate for rate in each] for label, each in rates.items()}
        yield f"{name}/{row}", gaps


def small_passes(lab: Lab, rounds: int) -> Samples:
    """The worker's own time for a pass of a few tokens, in a short context."""
    server = lab.ours(lab.smollm2_q4_k_m)
    passes = Passes(server, lab.scratch / "trace")
    server.start("--fpm-trace")
    known = lab.tokens(SHORT)
    server.complete("passes", known, SHORT, 1, 0)

    def trial(width: int) -> float:
        passes.new_lines()
        server.complete("passes", known + lab.tokens(width), width, 1, 0)
        rest()
        return passes.seconds()

    return interleave({str(width): partial(trial, width) for width in PASS_WIDTHS}, rounds)
