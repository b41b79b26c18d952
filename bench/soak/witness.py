"""A client that records what it is told, and holds every later reply, listing and restore to it."""

import itertools
import re
from collections import deque
from collections.abc import Callable
from functools import partial

from ..process import Json, Refused
from .caller import LONGEST_HISTORY, REPLY, Caller, Check, Unanswered, messages
from .history import Conversation, History, Save, Unsent, Violation, includes
from .responses import Responses

CHAT, DIVERGED = "/v1/chat/completions", re.compile("diverged-[0-9a-f]{8}")
CONVERSATIONS = 3
# Without a bucket, older ones are checked once more and deleted, so that room comes and goes.
KEPT = 4


class Witness:
    def __init__(self, name: str, caller: Caller) -> None:
        self.caller, self.responses = caller, Responses(caller)
        self.random, self.tokens, self.tally = caller.random, caller.tokens, caller.tally
        self.fresh = (
            Conversation(f"{name}-{n}", caller.shared, caller.keyed) for n in itertools.count()
        )
        self.active = list(itertools.islice(self.fresh, CONVERSATIONS))
        self.retired = deque[Conversation]()

    def act(self) -> None:
        if self.random.random() < 0.3:
            self.caller.replica = self.random.choice(self.caller.replicas)
        if self.random.random() < 0.15 and (repeats := self.caller.repeats()):
            self.caller.attempt(*self.random.choice(repeats))
            return
        if self.random.random() < 0.2:
            self.responses.act()
            return
        conversation = self.random.choice(self.active)
        weights: dict[Callable[[Conversation], object], int] = {self.replace: 3}
        if conversation.told:
            weights |= {self.append: 8, self.audit: 2, self.save: 2}
        # Late turns could change what a number names.
        if conversation.told and not conversation.lags:
            weights |= {self.rewind: 1, self.fork: 1}
        # A restore would hide whether a late turn became the head or a branch.
        if conversation.saves and not (conversation.unconfirmed or conversation.diverged):
            weights[self.restore] = 1
        [action] = self.random.choices(list(weights), list(weights.values()))
        sound = self.caller.attempt(conversation.name, partial(action, conversation)) is not False
        if not sound or len(conversation.told) >= LONGEST_HISTORY:
            self.retire(conversation, sound)

    def retire(self, conversation: Conversation, sound: bool) -> None:
        self.active[self.active.index(conversation)] = next(self.fresh)
        if sound:
            self.retired.append(conversation)
            if conversation.shared or len(self.retired) <= KEPT:
                return
            conversation = self.retired.popleft()
            self.caller.attempt(conversation.name, partial(self.audit, conversation))
        name = conversation.name
        self.caller.erase(name, "/delete_conversation", {"conversation_id": name})

    def about(self, conversation: Conversation, path: str, **fields: object) -> Json:
        return self.caller.call(path, {"conversation_id": conversation.name} | fields)

    def change(self, conversation: Conversation, path: str, **fields: object) -> Json:
        return self.caller.change(path, {"conversation_id": conversation.name} | fields)

    def chat(self, conversation: Conversation, history: History, mode: str) -> Json:
        body = {"messages": messages(history), "history": mode, "max_tokens": len(REPLY)}
        body |= self.caller.sampling()
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        reply = self.change(conversation, CHAT, **body)
        if reply.get("state_id"):
            conversation.numbers.add(reply["turn_number"])
        elif conversation.keyed:
            raise Violation("a keyed turn answered without a state_id", reply)
        return reply

    def append(self, conversation: Conversation) -> None:
        question, heads = self.caller.question(), conversation.possible_heads()
        try:
            reply = self.chat(conversation, (question,), "append")
        except Unanswered:
            conversation.perhaps({(*head, question) for head in heads if head}, append=True)
            raise
        except Refused as refusal:
            # A late turn that lands meanwhile wins the race for the head.
            excuses = {409: conversation.blocked or conversation.late, 404: () in heads}
            if excuses.get(refusal.status):
                self.tally[f"refused with {refusal.status}"] += 1
                return
            if refusal.status == 404:
                raise Violation("a conversation lost", heads) from refusal
            raise
        if not reply.get("state_id"):
            raise Violation("an append answered without a state_id", reply)
        fits = self.tokens.prompt_of(reply["usage"]["prompt_tokens"])
        conversation.appended(question, fits, self.caller.in_outage)
        self.tally["answered turns"] += 1

    def replace(self, conversation: Conversation) -> None:
        history = (*conversation.told, self.caller.question())
        try:
            reply = self.chat(conversation, history, "full")
        except Unanswered:
            conversation.perhaps({history})
            conversation.blocked = True
            raise
        conversation.replaced(history, recorded=bool(reply.get("state_id")))
        self.tally["answered turns" if reply.get("state_id") else "unrecorded turns"] += 1

    def save(self, conversation: Conversation) -> None:
        branch, heads = self.caller.question(), conversation.possible_heads()
        try:
            record = self.change(conversation, "/save_snapshot", branch_name=branch)
        except Unanswered:
            conversation.saves[branch] = Save(heads | conversation.older, certain=False)
            conversation.heads |= conversation.older
            raise
        except Refused as refusal:
            # There may be no head to name.
            if refusal.status in (404, 409) and (() in heads or conversation.blocked):
                return
            raise
        conversation.saved(branch, record["state_id"], self.tokens.state_of(record["token_count"]))
        self.tally["answered saves"] += 1

    def move_head(self, conversation: Conversation, to: set[History], **selector: object) -> Json:
        try:
            reply = self.change(conversation, "/restore_snapshot", **selector)
        except Unanswered:
            conversation.perhaps(to)
            raise
        restored = set(filter(self.tokens.state_of(reply["token_count"]), to))
        if not restored:
            raise Violation("a restore of another turn", reply)
        conversation.restored(restored)
        self.tally["restores"] += 1
        return reply

    def restore(self, conversation: Conversation, branch: str | None = None) -> None:
        branch = branch or self.random.choice(list(conversation.saves))
        save = conversation.saves[branch]
        if save.certain:
            reply = self.move_head(conversation, save.histories, branch_name=branch)
            if reply["reuse"]["computed_tokens"]:
                raise Violation("a save changed or lost its state", reply)

    def head_turn(self, conversation: Conversation) -> tuple[int, History] | None:
        """The turn that is surely the head, and so stays. A crash may have taken its state."""
        if not conversation.listed or conversation.rewound:
            return None
        turns = [it for it in self.audit(conversation) if not it["branch_name"]]
        record = max(turns, key=lambda it: it["turn_number"])
        history = self.contents(conversation, record)
        if history not in conversation.heads:
            raise Violation("the latest turn is not the head", record)
        return record["turn_number"], history

    def rewind(self, conversation: Conversation) -> None:
        if turn := self.head_turn(conversation):
            self.move_head(conversation, {turn[1]}, turn_number=turn[0])

    def fork(self, conversation: Conversation) -> None:
        if not (turn := self.head_turn(conversation)):
            return
        branch, (number, history) = self.caller.question(), turn
        try:
            self.change(conversation, "/fork_snapshot", turn_number=number, to_branch_name=branch)
        except Unanswered:
            conversation.saves[branch] = Save({history}, certain=False)
            raise
        conversation.saves[branch] = Save({history}, certain=True)
        self.tally["forks"] += 1

    def contents(self, conversation: Conversation, record: Json) -> History:
        selector = {name: record[name] for name in ("branch_name", "turn_number")}
        ids = self.about(conversation, "/get_snapshot_info", **selector)["metadata"]["fill_ids"]
        text = self.caller.call("/detokenize", {"tokens": ids})["text"]
        return tuple(re.findall(r"user\n([a-z]+)", text))

    def audit(self, conversation: Conversation) -> list[Json]:
        """Checks the listing, and returns it."""
        records: list[Json] = self.about(conversation, "/list_snapshots")["snapshots"]
        branches = {it["branch_name"]: it for it in records if it["branch_name"]}
        for name, save in list(conversation.saves.items()):
            if record := branches.pop(name, None):
                history = self.contents(conversation, record)
                if history not in save.histories or save.state_id not in (None, record["state_id"]):
                    raise Violation("a save changed or lost its state", record)
                conversation.saves[name] = Save({history}, True, record["state_id"])
            elif save.certain:
                raise Violation("a save lost", name)
            elif not conversation.shared:
                del conversation.saves[name]
        if strays := [it for it in branches if not (conversation.lags and DIVERGED.match(it))]:
            raise Violation("a save that was refused or absent is listed", strays)

        turns = [self.tokens.state_of(it["token_count"]) for it in records if not it["branch_name"]]
        if not all(any(map(fits, conversation.turns)) for fits in turns):
            raise Violation("a turn that was refused or absent is listed", records)
        numbers = {it["turn_number"] for it in records if not it["branch_name"]}
        if conversation.keyed and (extra := numbers - conversation.numbers):
            raise Violation("a keyed turn applied twice or though refused", extra)
        if lost := [it for it in conversation.listed if not any(fits(it) for fits in turns)]:
            raise Violation("a turn left the listing", lost)
        self.tally["listings"] += 1
        self.tally["turns listed without a state"] += sum(it["tier"] == "none" for it in records)
        return records

    def last_checks(self) -> list[Check]:
        """For when the faults are over. Each must go through in the end, on any replica."""

        def whole(conversation: Conversation) -> None:
            if conversation.unconfirmed or not conversation.diverged:
                self.append(conversation)
            records = self.audit(conversation)
            branches = [it for it in records if DIVERGED.match(it["branch_name"] or "")]
            # Late turns are sent in one write. If the last wins the head, all of them get numbers.
            turns = [it for it in records if not it["branch_name"]]
            turns.sort(key=lambda it: it["turn_number"])
            pairs = itertools.pairwise(turns)
            branches += [it for it, later in pairs if it["timestamp"] == later["timestamp"]]
            kept = [self.contents(conversation, record) for record in branches]
            lost = [it for it in conversation.diverged if not includes(kept, it)]
            if lost or conversation.unconfirmed:
                raise Unsent("a turn never reached the bucket", lost or conversation.unconfirmed)
            for branch in conversation.saves:
                self.restore(conversation, branch)
            self.tally["turns kept as a branch"] += len(conversation.diverged)

        conversations = [it for it in [*self.retired, *self.active] if it.told]
        checks: list[Check] = [(it.name, partial(whole, it)) for it in conversations]
        # The repeats go first, so that the rest would see a second effect.
        return self.caller.repeats() + checks + self.responses.last_checks()
