"""Chains of stored responses, each of which must go on from where it was answered."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ..process import Json, Refused
from .caller import LONGEST_HISTORY, REPLY, Caller, Check, Replica
from .history import History, Unsent, Violation

RESPONSES = "/v1/responses"
# Without a bucket, older ones are checked once more and deleted, so that room comes and goes.
KEPT = 10


@dataclass(frozen=True)
class Response:
    id: str
    history: History
    replica: Replica


class Responses:
    def __init__(self, caller: Caller) -> None:
        self.caller, self.stored = caller, deque[Response]()

    def act(self) -> None:
        caller = self.caller
        if not caller.shared and len(self.stored) > KEPT:
            oldest = self.stored.popleft()
            caller.attempt(oldest.id, partial(self.follow, oldest, store=False))
            caller.erase(oldest.id, f"{RESPONSES}/{oldest.id}", {}, "DELETE")
        last = self.stored[-1] if self.stored else None
        previous = last if last and len(last.history) < LONGEST_HISTORY else None
        caller.attempt("a response", partial(self.follow, previous, store=True))

    def follow(self, previous: Response | None, store: bool) -> None:
        caller = self.caller
        history = (*(previous.history if previous else ()), caller.question())
        body: Json = {"input": history[-1], "previous_response_id": previous and previous.id}
        body |= {"store": store, "max_output_tokens": len(REPLY), "ignore_eos": True}
        try:
            reply = (caller.change if store else caller.call)(RESPONSES, body | caller.sampling())
        except Refused as refusal:
            if refusal.status != 404 or not previous:
                raise
            if previous.replica is not caller.replica and not caller.keyed:
                raise Unsent("a response never reached the bucket", previous.id) from refusal
            with suppress(ValueError):
                self.stored.remove(previous)
            raise Violation("a response lost", previous.id) from refusal
        if not caller.tokens.prompt_of(reply["usage"]["input_tokens"])(history):
            raise Violation("a response on another history", reply)
        if store:
            self.stored.append(Response(reply["id"], history, caller.replica))
            caller.tally["answered responses"] += 1

    def last_checks(self) -> list[Check]:
        def elsewhere(response: Response) -> None:
            caller = self.caller
            caller.replica = max(caller.replicas, key=lambda it: it is not response.replica)
            self.follow(response, store=False)

        return [(it.id, partial(elsewhere, it)) for it in self.stored]
