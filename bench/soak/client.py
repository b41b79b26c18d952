"""A user who owns a few conversations, knows what each must hold, and accepts only the errors that
the manual promises for the faults at hand."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from string import ascii_lowercase
from typing import TypeVar

from ..process import Failure, Json, Process, Refused, expect
from .faults import Disk
from .oracle import GREEDY, LOGPROBS, Messages, Oracle, Reply

T = TypeVar("T")

CHAT = "/v1/chat/completions"
CONVERSATIONS, LONGEST_HISTORY, REPLY_TOKENS = 6, 16, 8
OUTAGE_SECONDS = 120


@dataclass(frozen=True)
class Save:
    messages: Messages
    state_id: str


@dataclass
class Conversation:
    name: str
    messages: Messages = field(default_factory=list)
    # None while the head is unknown, so that the next turn must bring the whole history.
    head: str | None = None
    # When the turn that made the head began.
    since: float = 0
    saves: dict[str, Save] = field(default_factory=dict)


class Client:
    def __init__(self, number: int, server: Process, oracle: Oracle, disk: Disk) -> None:
        self.server, self.oracle, self.disk = server, oracle, disk
        self.random, self.tally = Random(number), Counter[str]()
        self.names = (f"client {number}, chat {n}" for n in itertools.count())
        self.conversations = [Conversation(next(self.names)) for _ in range(CONVERSATIONS)]
        # Left alone from their last save until the end.
        self.archive: list[Conversation] = []

    def act(self) -> None:
        conversation = self.random.choice(self.conversations)
        weights = {self.turn: 10, self.disconnect: 1, self.probe: 3}
        if conversation.head:
            weights[self.save] = 5
        if conversation.saves:
            weights |= {self.restore: 2, self.fork: 1, self.transfer: 1}
        [action] = self.random.choices(list(weights), list(weights.values()))
        if len(conversation.messages) >= LONGEST_HISTORY:
            action = self.retire
        began = time.monotonic()
        try:
            action(conversation)
            self.tally[action.__name__] += 1
        except Refused as refusal:
            if refusal.status != 507 or not self.disk.was_full_since(began):
                raise
            self.tally["507"] += 1

    def retried(self, attempt: Callable[[], T]) -> T:
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            try:
                return attempt()
            except Refused as refusal:
                if refusal.status != 503 or time.monotonic() > deadline:
                    raise
                self.tally["503"] += 1
                time.sleep(0.1)

    def call(self, path: str, conversation: Conversation, **fields: object) -> Json:
        body = {"conversation_id": conversation.name} | fields
        return self.retried(lambda: self.server.call(path, body))

    def question(self) -> Json:
        letters = self.random.choices(ascii_lowercase, k=self.random.randint(5, 80))
        return {"role": "user", "content": "".join(letters)}

    def streamed(self, body: Json) -> tuple[Reply, Json]:
        with self.server.request(CHAT, body | {"stream": True}) as response:
            chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        if error := chunks[-1].get("error"):
            status = {"unavailable": 503, "storage_full": 507}.get(error["code"], 500)
            raise Refused("a stream", status, json.dumps(error).encode())
        parts = (choice.get("logprobs") for chunk in chunks for choice in chunk["choices"])
        return [token for part in parts if part for token in part["content"]], chunks[-1]

    def whole(self, body: Json) -> tuple[Reply, Json]:
        answer = self.server.call(CHAT, body)
        return answer["choices"][0]["logprobs"]["content"], answer

    def answered(self, messages: Messages, reply: Reply) -> Messages:
        """Checks the reply, and gives the history that ends with it."""
        expect("a reply's length", len(reply), REPLY_TOKENS)
        self.oracle.check(messages, reply)
        if len(messages) > 1 and self.random.random() < 0.05:
            self.oracle.control([self.question(), *messages[1:]], reply)
        return [*messages, {"role": "assistant", "content": "".join(t["token"] for t in reply)}]

    def turn(self, conversation: Conversation) -> None:
        messages = [*conversation.messages, self.question()]
        body: Json = {"conversation_id": conversation.name, "messages": messages}
        if conversation.head and self.random.random() < 0.5:
            body |= {"messages": messages[-1:], "history": "append", "if_state": conversation.head}
        body |= {"max_tokens": REPLY_TOKENS} | GREEDY | LOGPROBS
        send = self.random.choice([self.whole, self.streamed])
        began = time.monotonic()
        reply, last = self.retried(lambda: send(body))
        if conversation.head:
            self.count_reuse(last["reuse"], messages[-1], conversation.since)
        conversation.since = began
        conversation.messages = self.answered(messages, reply)
        conversation.head = self.recorded(last, began)

    def recorded(self, reply: Json, began: float) -> str | None:
        """A turn that brings its whole history is answered even when it cannot be recorded."""
        if not reply.get("state_id") and not self.disk.was_full_since(began):
            raise Failure(f"a turn was not recorded: {reply}")
        return reply.get("state_id")

    def count_reuse(self, reuse: Json, question: Json, since: float) -> None:
        """A character is a token, and the template adds fewer than 32."""
        if reuse["computed_tokens"] < len(question["content"]) + 32:
            self.tally[f"from {reuse['source']}"] += 1
        elif reuse["miss_reason"] == "evicted" and self.disk.was_full_since(since):
            self.tally["recomputed after a full disk"] += 1
        else:
            raise Failure(f"a turn was computed twice: {reuse}")

    def disconnect(self, conversation: Conversation) -> None:
        messages = [*conversation.messages, self.question()]
        body = {"conversation_id": conversation.name, "messages": messages, "stream": True} | GREEDY

        def leave() -> None:
            with self.server.request(CHAT, body | {"max_tokens": 1000}) as response:
                for _ in range(self.random.randrange(8)):
                    response.readline()

        conversation.head = None
        self.retried(leave)

    def probe(self, _: Conversation) -> None:
        body = {"text": self.question()["content"][:20], "sampling_params": {"max_new_tokens": 1}}
        reply = self.retried(lambda: self.server.call("/generate", body))
        expect("a probe's length", reply["meta_info"]["completion_tokens"], 1)

    def save(self, conversation: Conversation) -> None:
        branch = self.random.choice("ab")
        try:
            record = self.call("/save_snapshot", conversation, branch_name=branch)
        except Refused:
            listed = self.call("/list_snapshots", conversation)["snapshots"]
            found = {it["branch_name"]: it["state_id"] for it in listed if it["branch_name"]}
            before = {name: save.state_id for name, save in conversation.saves.items()}
            expect("what a refused save left", found, before)
            raise
        # A state that a full disk had no room for is computed again, under a new id.
        if record["state_id"] != conversation.head and self.disk.was_full_since(conversation.since):
            conversation.head = record["state_id"]
            self.tally["recomputed after a full disk"] += 1
        expect("the saved state", record["state_id"], conversation.head)
        conversation.saves[branch] = Save(conversation.messages, record["state_id"])

    def restore(self, conversation: Conversation) -> None:
        self.continue_from(conversation, self.random.choice(list(conversation.saves)))

    def continue_from(self, conversation: Conversation, branch: str) -> None:
        save, question = conversation.saves[branch], self.question()
        record = self.call("/get_snapshot_info", conversation, branch_name=branch)
        expect(f"{conversation.name}'s branch {branch}", record["state_id"], save.state_id)
        request = {"branch_name": branch, "create_new_request": True, "messages": [question]}
        request |= {"max_new_tokens": REPLY_TOKENS, "sampling_params": GREEDY} | LOGPROBS
        conversation.since = time.monotonic()
        answer = self.call("/restore_snapshot", conversation, **request)
        expect("what a restore reused", answer["reuse"]["reused_tokens"], record["token_count"] - 1)
        history = self.answered([*save.messages, question], answer["logprobs"]["content"])
        # On a full disk the reply may name the old head, which stayed.
        is_unsure = self.disk.was_full_since(conversation.since)
        conversation.messages = history
        conversation.head = None if is_unsure else answer["state_id"]
        self.tally["saves checked"] += 1

    def fork(self, conversation: Conversation) -> None:
        branch, copy = self.random.choice(list(conversation.saves)), Conversation(next(self.names))
        self.call("/fork_snapshot", conversation, branch_name=branch, to_conversation_id=copy.name)
        self.check_copy(copy, conversation.saves[branch])

    def transfer(self, conversation: Conversation) -> None:
        branch, copy = self.random.choice(list(conversation.saves)), Conversation(next(self.names))
        selector = {"conversation_id": conversation.name, "branch_name": branch}
        with self.server.request("/export_snapshot", selector) as response:
            file = response.read()
        path = f"/import_snapshot?conversation_id={copy.name.replace(' ', '+')}"
        self.retried(lambda: self.server.call(path, file))
        self.check_copy(copy, conversation.saves[branch])

    def check_copy(self, copy: Conversation, original: Save) -> None:
        record = self.call("/save_snapshot", copy, branch_name="copy")
        copy.saves["copy"] = Save(original.messages, record["state_id"])
        self.delete(copy)

    def check_saves(self, conversation: Conversation) -> None:
        for branch in conversation.saves:
            self.continue_from(conversation, branch)

    def delete(self, conversation: Conversation) -> None:
        self.check_saves(conversation)
        self.call("/delete_conversation", conversation)
        expect("what a delete left", self.call("/list_snapshots", conversation)["snapshots"], [])

    def retire(self, conversation: Conversation) -> None:
        self.conversations.remove(conversation)
        self.conversations.append(Conversation(next(self.names)))
        if conversation.saves and len(self.archive) < CONVERSATIONS:
            self.archive.append(conversation)
        else:
            self.delete(conversation)


def total(clients: list[Client]) -> Counter[str]:
    tally = sum((client.tally for client in clients), Counter[str]())
    for event in "503", "507", "from ram", "from disk", "saves checked":
        if not tally[event]:
            raise Failure(f"the run was too short to see any of: {event}")
    return tally
