"""What the checkpoints within a long prompt cost on a model that cannot rewind."""

import json
import os
from functools import partial

from .lab import Lab, Samples, interleave, rest, timed
from .process import Failure


def cold_prefill(lab: Lab, tokens: int, rounds: int) -> Samples:
    """Against `store: false`, which takes no checkpoint and keeps no state."""
    server, trace = lab.ours(lab.hybrid), lab.scratch / "trace"
    publisher = {"DYN_FPM_OUTPUT_PATH": str(trace), "DYN_FORWARDPASS_METRIC_PORT": "0"}
    server.environment = os.environ | publisher
    server.start("--context-length", str(tokens + 1), "--max-running-requests", "1", "--fpm-trace")
    outside: list[float] = []
    with next(trace.iterdir()).open() as passes:

        def trial(store: bool) -> float:
            request = server.request_for("long", lab.tokens(tokens), 1) | {"store": store}
            seconds = timed(lambda: server.check(server.call("/generate", request), tokens, 1))
            rest()
            in_model = sum(float(json.loads(line)["wall_time"]) for line in passes)
            if not in_model:
                raise Failure("the trace has no forward pass of this prompt")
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
