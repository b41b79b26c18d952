"""Requests to servers that are being killed: which were answered, refused, or cut."""

import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from random import Random
from string import ascii_lowercase
from threading import Event

from ..process import Json, Process, Refused
from .history import Fits, History, Unsent, Violation
from .proxy import Proxy

REPLY, LONGEST_HISTORY = "XX", 8
STATUSES = {"unavailable": 503, "storage_full": 507, "conflict": 409}
LAST_EVENTS = b"data: [DONE]", b"response.completed", b"response.incomplete", b"response.failed"

# What is checked, and how.
Check = tuple[str, Callable[[], object]]


@dataclass
class Replica:
    server: Process
    proxy: Proxy | None = None
    up: Event = field(default_factory=Event)


class Unanswered(Exception):
    """The request may or may not have applied."""


def messages(history: History) -> list[Json]:
    pairs = (
        ({"role": "user", "content": question}, {"role": "assistant", "content": REPLY})
        for question in history
    )
    return [message for pair in pairs for message in pair][:-1]


class Tokens:
    """A letter is one token, so the count in a reply tells which history it was built on."""

    def __init__(self, server: Process, key: str | None) -> None:
        def count(*history: str) -> int:
            body = {"messages": messages(history)}
            return len(server.call("/tokenize_chat", body, key)["token_ids"])

        self.per_turn = count("a", "a") - count("a") - 1
        self.start = count("a") - self.per_turn - 1
        [self.reply] = server.call("/tokenize", {"prompt": REPLY[0]}, key)["tokens"]

    def prompt_of(self, count: int) -> Fits:
        return lambda it: count == self.start + sum(len(text) + self.per_turn for text in it)

    def state_of(self, count: int) -> Fits:
        return self.prompt_of(count - len(REPLY))


def merged(stream: bytes) -> Json:
    """A stream as one reply. It counts only once its last event has arrived whole."""
    events = stream.split(b"\n\n")[:-1]
    if not events or not any(name in events[-1] for name in LAST_EVENTS):
        raise Unanswered
    chunks = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]
    reply = {name: it for chunk in chunks for name, it in chunk.items() if it is not None}
    reply = dict(reply.get("response", reply))
    if failure := reply.get("error"):
        raise Refused("a stream", STATUSES.get(failure["code"], 500), json.dumps(failure).encode())
    deltas = (choice["delta"] for chunk in chunks for choice in chunk.get("choices", ()))
    return reply | {"choices": "".join(delta.get("content") or "" for delta in deltas)}


class Caller:
    """One client's connection to the replicas, and its record of how its requests went."""

    keyed = False

    def __init__(self, key: str | None, replicas: list[Replica], random: Random) -> None:
        self.key, self.replicas, self.random = key, replicas, random
        self.replica, self.shared = replicas[0], len(replicas) > 1
        self.tokens = Tokens(self.replica.server, key)
        self.tally, self.violations = Counter[str](), list[Violation]()
        self.unsent: dict[str, Unsent] = {}
        # Whether the bucket failed its replica during the last call.
        self.in_outage = False

    def question(self) -> str:
        return "".join(self.random.choices(ascii_lowercase, k=self.random.randint(6, 40)))

    def sampling(self) -> Json:
        stream = self.random.random() < 0.5
        return {"temperature": 0, "logit_bias": {self.tokens.reply: 100}, "stream": stream}

    def call(self, path: str, body: Json, method: str = "POST", once: str | None = None) -> Json:
        self.replica.up.wait()
        began, proxy = time.monotonic(), self.replica.proxy
        try:
            with self.replica.server.request(path, body, self.key, method, once) as response:
                text = response.read()
            self.in_outage = proxy is not None and proxy.failed_since(began)
            return merged(text) if body.get("stream") else dict(json.loads(text))
        except (OSError, HTTPException) as error:
            raise Unanswered from error
        except Refused as refusal:
            # The bucket may have taken a write whose answer was lost.
            if refusal.status == 503 and self.shared:
                raise Unanswered("503") from refusal
            raise

    def change(self, path: str, body: Json) -> Json:
        """A call that changes a conversation or stores a response."""
        return self.call(path, body)

    def repeats(self) -> list[Check]:
        """A check for each answered call that may be sent again."""
        return []

    def erase(self, subject: str, path: str, body: Json, method: str = "POST") -> None:
        """Deletes only make room, so nothing is held to them."""
        for _ in range(5):
            with suppress(Unanswered, Refused):
                self.call(path, body, method)
                return

    def attempt(self, subject: str, action: Callable[[], object]) -> bool | None:
        """True if the action went through, False on a violation, and None if it may be repeated."""
        try:
            action()
            return True
        except Unanswered as cause:
            self.tally["refused with 503" if cause.args else "unanswered"] += 1
        except Refused as refusal:
            if refusal.status not in (503, 507):
                return self.report(subject, Violation(f"an unexpected {refusal.status}", refusal))
            self.tally[f"refused with {refusal.status}"] += 1
        except Unsent as violation:
            self.unsent[subject] = violation
        except Violation as violation:
            return self.report(subject, violation)
        return None

    def report(self, subject: str, violation: Violation) -> bool:
        violation.args = (f"{subject}: {violation}",)
        self.violations.append(violation)
        return False
