"""What a reply should have been: a second, undisturbed server computes each chat from nothing."""

from threading import Lock

from ..process import Failure, Json, Process

Messages = list[Json]
# The entries of a reply's `logprobs.content`, one for each token.
Reply = list[Json]

GREEDY = {"temperature": 0, "ignore_eos": True}
LOGPROBS = {"logprobs": True, "top_logprobs": 5}


class Oracle:
    """It allows no tolerance: tokens and log-probabilities are equal bit for bit."""

    def __init__(self, server: Process) -> None:
        self.server, self.lock = server, Lock()
        self.checked = 0
        # For each control, whether it was caught.
        self.controls: list[bool] = []

    def answer(self, messages: Messages, length: int) -> Reply:
        request = {"messages": messages, "max_tokens": length, "reuse": "off", "store": False}
        reply = self.server.call("/v1/chat/completions", request | GREEDY | LOGPROBS)
        return list(reply["choices"][0]["logprobs"]["content"])

    def check(self, messages: Messages, found: Reply) -> None:
        if (wanted := self.answer(messages, len(found))) != found:
            raise Failure(f"a wrong answer to {messages}: {found} instead of {wanted}")
        with self.lock:
            self.checked += 1

    def control(self, messages: Messages, found: Reply) -> None:
        """Notes whether a right reply is refused as the answer to these other messages."""
        self.controls.append(self.answer(messages, len(found)) != found)
