"""One model's passes, against each of llama-server's settings and the machine's limit."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from . import ceiling, crowds
from .lab import Lab, Samples, Trial, interleave, timed
from .servers import PEER_SETTINGS, SLOTS, Server
from .turns import NEW_TOKENS, Arena

SHORT = 64
# For each experiment, what the page calls its model, and the length of its conversation.
MODELS = {
    "speed-f16": ("SmolLM2, F16", 4000),
    "speed-q4": ("0.6B, Q4_K_M", 2000),
    "speed-hybrid": ("350M hybrid, F16", 2000),
}


def measure(lab: Lab, name: str, model: Path) -> Iterator[tuple[str, Samples]]:
    """All in seconds: of a request, or between two tokens of a stream."""
    peaks, length = ceiling.measure(lab.threads), MODELS[name][1]
    limit, arena = ceiling.Ceiling(model, peaks), Arena(lab, model, list(PEER_SETTINGS))
    yield f"{name}/peaks", {label: [peak] for label, peak in vars(peaks).items()}

    long, samples = arena.prefill("long", length, None)
    again = arena.prefill("again", length, None)[1]
    samples = {label: seconds + again[label] for label, seconds in samples.items()}
    yield f"{name}/prefill", samples | {"limit": [limit.seconds(0, length)]}

    def turn(server: Server) -> float:
        arena.stage(server, long, "disk")
        return timed(server.resume, long, lab.tokens(NEW_TOKENS), "disk")

    servers: list[Server] = [arena.without_ram_tier(), *arena.peers]
    trials: dict[str, Trial] = {server.name: partial(turn, server) for server in servers}
    yield (
        f"{name}/turn",
        interleave(trials, 15) | {"limit": [limit.seconds(length, NEW_TOKENS + 1)]},
    )

    short = arena.prefill("short", SHORT, None)[0]
    for row, start, count, rounds in (
        ("short", short, 1, 5),
        ("long", long, 1, 3),
        ("streams", long, SLOTS, 1),
    ):
        rates = crowds.streams(arena, start, count, rounds)
        gaps = {label: [count / rate for rate in each] for label, each in rates.items()}
        yield f"{name}/{row}", gaps | {"limit": [limit.seconds(len(start.tokens), 1, count)]}
