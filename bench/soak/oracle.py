"""What a reply should have been: a second, undisturbed server computes each chat from nothing."""

from collections.abc import Iterator
from threading import Lock

from ..process import Failure, Json, Process

Messages = list[Json]
# The entries of a reply's `logprobs.content`, one for each token.
Reply = list[Json]

# Requests that share a forward pass round differently, so log-probabilities only come close.
TOLERANCE = 0.005
GREEDY = {"temperature": 0, "ignore_eos": True}
LOGPROBS = {"logprobs": True, "top_logprobs": 5}


def gaps(found: Reply, wanted: Reply) -> Iterator[float]:
    """Between the likeliest tokens, rank by rank, until a near tie parts the two replies."""
    for ours, theirs in zip(found, wanted, strict=True):
        for one, other in zip(ours["top_logprobs"], theirs["top_logprobs"], strict=True):
            yield abs(one["logprob"] - other["logprob"])
        if ours["token"] != theirs["token"]:
            chances = {entry["token"]: entry["logprob"] for entry in theirs["top_logprobs"]}
            yield theirs["logprob"] - chances.get(ours["token"], float("-inf"))
            return


class Oracle:
    def __init__(self, server: Process) -> None:
        self.server, self.lock = server, Lock()
        self.checked, self.widest = 0, 0.0
        self.controls: list[float] = []

    def gap(self, messages: Messages, found: Reply) -> float:
        request = {"messages": messages, "max_tokens": len(found), "reuse": "off", "store": False}
        reply = self.server.call("/v1/chat/completions", request | GREEDY | LOGPROBS)
        return max(gaps(found, reply["choices"][0]["logprobs"]["content"]))

    def check(self, messages: Messages, found: Reply) -> None:
        gap = self.gap(messages, found)
        if not gap <= TOLERANCE:
            raise Failure(f"a wrong answer, by {gap:.4f}: {found} to {messages}")
        with self.lock:
            self.checked += 1
            self.widest = max(self.widest, gap)

    def control(self, messages: Messages, found: Reply) -> None:
        """Notes how far off a right reply is, taken as the answer to these other messages."""
        self.controls.append(self.gap(messages, found))
