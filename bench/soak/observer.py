"""Reads a conversation back from the server, and compares it with the reference tree."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..process import Json, Refused
from .caller import REPLY, Caller, Unanswered, messages
from .history import Violation
from .tree import Tree, Turn

# What `/list_turns` and `/list_snapshots` say, without times and sizes.
Picture = tuple[list[tuple[object, ...]], list[tuple[object, ...]]]


def require(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Violation(what, f"found {found!r}, wanted {wanted!r}")


def picture_of(tree: Tree) -> Picture:
    def row(turn: Turn) -> tuple[object, ...]:
        branches = sorted(name for name, at in tree.branches.items() if at == turn.id)
        is_saved = any(saved == turn.id for saved, _ in tree.saves.values())
        marks = turn.id == tree.head, bool(tree.names(turn.id)), is_saved, turn.rewritten
        return turn.number, turn.id, turn.parent, branches, *marks, turn.said[-1]

    named = [(name, id) for id in tree.turns for name in tree.names(id)]
    named.sort(key=lambda it: (isinstance(it[0], str), it))
    snapshots = [
        (name, id, name in tree.saves, tree.saves.get(name, (id, None))[1]) for name, id in named
    ]
    return [row(turn) for turn in sorted(tree.turns.values(), key=lambda it: it.number)], [
        *snapshots
    ]


def require_picture(found: Picture, tree: Tree) -> None:
    for rows, wanted in zip(found, picture_of(tree), strict=True):
        differing = (
            [row for row in rows if row not in wanted],
            [row for row in wanted if row not in rows],
        )
        require("a wrong tree", *differing)
        require("a wrong order", rows, wanted)


class Observer:
    def __init__(self, caller: Caller, folder: Path | None) -> None:
        self.caller = caller
        # The store's files, where they can be searched for text.
        self.folder = folder

    def insist(self, send: Callable[[], Json]) -> Json:
        """For a call that may be repeated."""
        while True:
            try:
                return send()
            except Unanswered:
                self.wait_for_calm()
            except Refused as refusal:
                if refusal.status != 503:
                    raise
            time.sleep(0.02)

    def read(self, path: str, body: Json, method: str = "POST") -> Json:
        return self.insist(lambda: self.caller.call(path, body, method))

    def wait_for_calm(self) -> None:
        """A stalled write lands as its stall ends, and may not be taken for absent before."""
        proxy = self.caller.replica.proxy
        while proxy and proxy.failed_since(time.monotonic() - 0.5):
            time.sleep(0.05)
        time.sleep(0.2 if proxy else 0)

    def picture(self, name: str) -> Picture:
        about = {"conversation_id": name}
        fields = "turn_number state_id parent branches head snapshot saved rewritten excerpt"
        turns = self.read("/list_turns", about)["turns"]
        records = self.read("/list_snapshots", about)["snapshots"]

        def snapshot(record: Json) -> tuple[object, ...]:
            name = record["branch_name"] or record["turn_number"]
            return name, record["state_id"], record["saved"], (record["metadata"] or {}).get("note")

        rows = [tuple(turn[field] for field in fields.split()) for turn in turns]
        return rows, [snapshot(record) for record in records]

    def check_transcript(self, name: str, turn: Turn, **selector: object) -> None:
        read = self.read("/get_messages", {"conversation_id": name} | selector)
        found = [(it["role"], it["content"]) for it in read["messages"]]
        wanted = [(it["role"], it["content"]) for it in messages(turn.said)] + [
            ("assistant", REPLY)
        ]
        require("a wrong transcript", (read["state_id"], found), (turn.id, wanted))

    def check_default(self, name: str, tree: Tree) -> None:
        """With no selector, the latest snapshot among the head and its ancestors."""
        for id in tree.ancestry(tree.head):
            if tree.names(id) or tree.turns[id].picked:
                found = self.read("/get_snapshot_info", {"conversation_id": name})["state_id"]
                require("a wrong default snapshot", found, id)
                return

    def check_prompt(self, said: tuple[str, ...], tokens: int) -> None:
        wanted = self.read("/tokenize_chat", {"messages": messages(said)})["token_ids"]
        require("a prompt of another history", tokens, len(wanted))

    def check_erased(self, markers: set[str]) -> None:
        if not self.folder:
            return
        texts = {"/recent_requests": repr(self.read("/recent_requests", {"limit": 1000})).encode()}
        for path in self.folder.rglob("*"):
            with suppress(OSError):
                texts[str(path)] = path.read_bytes()
        left = [
            (it, place) for place, text in texts.items() for it in markers if it.encode() in text
        ]
        require("deleted text that is left", left, [])

    def is_stored(self, response: str) -> bool:
        try:
            self.read(f"/v1/responses/{response}/input_items", {}, "GET")
        except Refused as refusal:
            require("the status of a deleted response", refusal.status, 404)
            return False
        return True
