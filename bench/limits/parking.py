"""A tenant must get a slot although another's replies fill them all, and never end."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack

from ..lab import timed
from ..process import expect, wait_until
from .requests import endless
from .server import SLOTS, Server
from .wire import BYSTANDERS_KEY, Answer, exchange, head, send

MOST_SECONDS = 1.0
ROUNDS = 15
PROMPT_TOKENS = 2000


def beside_endless_replies(server: Server, faults: list[str]) -> Iterator[list[str]]:
    def first_token() -> None:
        body = b'{"input_ids":[400,401],"sampling_params":{"max_new_tokens":1},"store":false}'
        request = [head("/generate", len(body), key=BYSTANDERS_KEY), body]
        expect("the bystander's answer", exchange(server.port, request), Answer(200, ""))

    def measure() -> list[float]:
        times = []
        for _ in range(ROUNDS):
            times.append(timed(first_token))
            # For the parked reply to come back.
            time.sleep(0.5)
        return times

    quiet = measure()
    with ExitStack() as held:
        for _ in range(SLOTS):
            held.enter_context(send(server.port, endless(PROMPT_TOKENS)))
        begun = "first_token_seconds_count"
        wait_until("the replies to begin", lambda: server.metric(begun) == ROUNDS + SLOTS, 600)
        busy = measure()
    if max(busy) > MOST_SECONDS:
        faults.append(f"beside endless replies, a first token took {max(busy):.2f} s")
    yield ["Another tenant's first token", "Median, ms", "Slowest, ms"]
    for name, times in {"Quiet": quiet, f"Beside {SLOTS} endless replies": busy}.items():
        yield [name, f"{statistics.median(times) * 1e3:.0f}", f"{max(times) * 1e3:.0f}"]
