"""A caller that sends an `Idempotency-Key` with each change, and so leaves none in doubt."""

import itertools
import time
from dataclasses import dataclass
from functools import partial
from random import Random

from ..process import Json, Refused
from .caller import Caller, Check, Replica, Unanswered
from .history import Violation

# A repeat may have to outwait a lease several times, since kills and outages cut the wait short.
PATIENCE_SECONDS, PAUSE_SECONDS = 240, 0.05
# If the reply to a save, a fork or a restore was not kept, these tell of the time of the repeat.
MAY_DIFFER = {"written_bytes", "tier", "head", "restore_time_ms", "reuse"}


@dataclass(frozen=True)
class Call:
    key: str
    path: str
    body: Json


def lasting(reply: Json) -> Json:
    fields = reply | (reply.get("metadata") or {}) | {"metadata": None}
    # What follows a semicolon tells of the work that this attempt did.
    fields["message"] = (fields.get("message") or "").partition(";")[0]
    return {name: it for name, it in fields.items() if name not in MAY_DIFFER}


class KeyedCaller(Caller):
    keyed = True

    def __init__(self, name: str, key: str | None, replicas: list[Replica], random: Random) -> None:
        super().__init__(key, replicas, random)
        self.fresh = (f"{name}-key-{n}" for n in itertools.count())
        # By the conversation or response that they changed.
        self.answered: dict[str, list[tuple[Call, Json]]] = {}

    def change(self, path: str, body: Json) -> Json:
        call = Call(next(self.fresh), path, body)
        reply = self.insist(call)
        # What is answered under a key is in the bucket, whatever the proxy did meanwhile.
        self.in_outage = False
        subject = body.get("conversation_id") or reply["id"]
        self.answered.setdefault(subject, []).append((call, lasting(reply)))
        self.tally["keyed calls answered"] += 1
        return reply

    def insist(self, call: Call) -> Json:
        deadline, tries = time.monotonic() + PATIENCE_SECONDS, 0
        while time.monotonic() < deadline:
            try:
                reply = self.call(call.path, call.body, once=call.key)
            except Unanswered:
                pass
            except Refused as refusal:
                # A bucket has room for all, so there 507 is an outage. A full disk may stay full.
                retry = refusal.status == 507 and (self.shared or self.random.random() < 0.5)
                if refusal.status != 503 and not retry:
                    raise
            else:
                self.tally["keyed calls that needed a retry"] += tries > 0
                return reply
            self.replica, tries = self.random.choice(self.replicas), tries + 1
            time.sleep(PAUSE_SECONDS)
        raise Violation("a keyed call never answered", call)

    def repeat(self, call: Call, first: Json) -> None:
        """A second effect would show in the conversation's later replies and listings."""
        try:
            reply = lasting(self.insist(call))
        except Refused as refusal:
            raise Violation("a repeat refused", (call, refusal)) from refusal
        pairs = {name: (first.get(name), reply.get(name)) for name in first | reply}
        if changed := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
            raise Violation("a repeat got another reply", (call, changed))
        self.tally["keyed replies given again"] += 1

    def repeats(self) -> list[Check]:
        calls = ((subject, it) for subject, kept in self.answered.items() for it in kept)
        return [(subject, partial(self.repeat, *it)) for subject, it in calls]

    def erase(self, subject: str, path: str, body: Json, method: str = "POST") -> None:
        # Keys go with their conversation, so a repeat would now apply anew.
        self.answered.pop(subject, None)
        super().erase(subject, path, body, method)
