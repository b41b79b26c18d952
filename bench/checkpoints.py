"""What the checkpoints within a long prompt cost on a model that cannot rewind."""

from functools import partial

from .lab import Lab, Samples, interleave, rest, timed
from .passes import Passes


def cold_prefill(lab: Lab, tokens: int, rounds: int) -> Samples:
    """Against `store: false`, which takes no checkpoint and keeps no state."""
    server = lab.ours(lab.hybrid)
    passes = Passes(server, lab.scratch / "trace")
    server.start("--context-length", str(tokens + 1), "--max-running-requests", "1", "--fpm-trace")
    outside: list[float] = []

    def trial(store: bool) -> float:
        request = server.request_for("long", lab.tokens(tokens), 1) | {"store": store}
        seconds = timed(lambda: server.check(server.call("/generate", request), tokens, 1))
        rest()
        in_model = passes.seconds()
        if store:
            outside.append(seconds / in_model - 1)
            # The save waits for the write, which must not slow the next trial.
            server.save("long", 0)
        return seconds

    trials = {"kept": partial(trial, True), "unkept": partial(trial, False)}
    samples = interleave({**trials}, rounds, warm_up=0)
    size = server.call("/get_snapshot_info", {"conversation_id": "long"})["size_bytes"]
    return samples | {
        "ratio": [kept / unkept for kept, unkept in zip(*samples.values(), strict=True)],
        "share added outside forward passes": outside,
        "state (MB)": [size / 1e6],
    }
