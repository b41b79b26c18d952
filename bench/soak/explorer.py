"""A client that makes random calls on a few conversations, and after each holds the server to the
reference tree. Every request has a marker, which must be nowhere once its holders are deleted."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from http.client import HTTPException
from pathlib import Path
from string import ascii_lowercase

from ..process import Json, Refused
from .caller import REPLY, Caller, Unanswered, messages
from .history import Violation
from .observer import Observer, picture_of, require, require_picture
from .tree import Name, Tree, Turn

CHAT, BRANCHES = "/v1/chat/completions", ["left", "right", "far"]
CONVERSATIONS, MOST_TURNS, TTL_SECONDS = 3, 14, 0.05
# Stands for the owner of requests without a conversation.
ANONYMOUS = ""

# What a call does to a tree, given the id of the turn that it adds. It may give a status instead.
Change = Callable[[Tree, str], int | None]


def selector(name: Name) -> Json:
    return {"branch_name" if isinstance(name, str) else "turn_number": name}


class Explorer:
    def __init__(self, name: str, caller: Caller, retention: int, folder: Path | None) -> None:
        self.caller, self.observer = caller, Observer(caller, folder)
        self.random, self.tally, self.retention = caller.random, caller.tally, retention
        self.trees = {f"{name}-{n}": Tree(retention) for n in range(CONVERSATIONS)}
        self.keys = (f"{name}-key-{n}" for n in itertools.count())
        # A turn that might go unrecorded, or reach the bucket late, is sent with a condition.
        self.is_cautious = True
        self.planted: set[str] = set()
        # By owner, what failed calls may have left in its cache, and in responses without a turn.
        self.cached = defaultdict[str, set[str]](set)
        self.stray = defaultdict[str, set[str]](set)
        # By id, each response's conversation and turn.
        self.responses: dict[str, tuple[str, str]] = {}

    def act(self) -> None:
        if self.random.random() < 0.3:
            self.caller.replica = self.random.choice(self.caller.replicas)
        name = self.random.choice(list(self.trees))
        tree = self.trees[name]
        weights: dict[Callable[[str], None], float] = {self.whole: 4, self.adopt: 1, self.aside: 1}
        if tree.turns:
            weights |= {self.append: 8, self.restore: 2, self.generate: 1, self.save: 3}
            weights |= {
                self.expire: 1,
                self.fork: 2,
                self.transfer: 1,
                self.delete: 3,
                self.wipe: 0.2,
            }
        [action] = self.random.choices(list(weights), list(weights.values()))
        (self.wipe if len(tree.turns) > MOST_TURNS else action)(name)
        self.tally["calls held to the tree"] += 1

    def marker(self) -> str:
        marker = "".join(self.random.choices(ascii_lowercase, k=12))
        self.planted.add(marker)
        return marker

    def any_turn(self, name: str) -> Turn:
        return self.random.choice(list(self.trees[name].turns.values()))

    def any_line(self) -> str | None:
        return self.random.choice([None, None, None, *BRANCHES])

    def held(self, name: str) -> set[str]:
        tree = self.trees[name]
        notes = {note for _, note in tree.saves.values() if note}
        return notes.union(*(turn.said for turn in tree.turns.values()))

    def apply(
        self, name: str, send: Callable[[], Json], change: Change, text: tuple[str, ...] = ()
    ) -> Json | None:
        """Makes a call, and gives its reply if it succeeded. An unanswered one may have applied."""
        before = self.trees[name]
        status = change(deepcopy(before), "new")
        reply, may_apply = None, False
        try:
            reply = send()
            require("a call that should have been refused", None, status)
        except Unanswered:
            self.observer.wait_for_calm()
            may_apply = status is None
            self.tally["calls left in doubt"] += 1
        except Refused as refusal:
            if refusal.status not in (503, 507):
                require(f"a refusal ({refusal})", refusal.status, status)
            self.tally[f"refused with {refusal.status}"] += 1

        found = self.observer.picture(name)
        unknown = [str(row[1]) for row in found[0] if row[1] not in before.turns]
        after = deepcopy(before)
        change(after, unknown[-1] if unknown else "new")
        is_applied = reply is not None or may_apply and found != picture_of(before)
        self.cached[name] |= set() if reply else self.held(name) | set(text)
        tree = self.trees[name] = after if is_applied else before
        require_picture(found, tree)
        if tree.head:
            self.observer.check_transcript(name, tree.turns[tree.head])
            self.observer.check_default(name, tree)
            turn = self.any_turn(name)
            self.observer.check_transcript(name, turn, turn_number=turn.number)
        return reply

    def change(self, name: str, path: str, body: Json, change: Change, *text: str) -> Json | None:
        body = {"conversation_id": name} | body
        return self.apply(name, lambda: self.caller.call(path, body), change, text)

    def turn(
        self, name: str, turn: Turn, branch: str | None, body: Json, status: int | None
    ) -> None:
        """A chat turn or a response, with other choices or a key."""
        is_response = body["history"] == "append" and self.random.random() < 0.2
        body = {"conversation_id": name, "branch_name": branch} | body | self.caller.sampling()
        body["stream"] = False
        if is_response:
            body |= {"input": body.pop("messages"), "max_output_tokens": len(REPLY)}
        else:
            body |= {"max_tokens": len(REPLY), "n": self.random.choice([1, 1, 2])}
        needs_key = self.is_cautious and not (turn.parent or body.get("if_state"))
        key = next(self.keys) if needs_key or self.random.random() < 0.2 else None
        path = "/v1/responses" if is_response else CHAT

        def change(tree: Tree, id: str) -> int | None:
            if not status:
                tree.add(Turn(id, turn.said, turn.parent), branch)
                tree.move_branch(branch, id) if branch else tree.pick(id)
            return status

        reply = self.apply(name, lambda: self.caller.call(path, body, once=key), change, turn.said)
        if not reply:
            self.stray[name] |= set(turn.said if is_response else ())
            return
        made = self.trees[name].turns[reply["state_id"]]
        require("a wrong reply", (reply["turn_number"], made.said), (made.number, turn.said))
        self.observer.check_prompt(
            turn.said, reply["usage"]["total_tokens"] - len(REPLY) * body.get("n", 1)
        )
        if is_response:
            self.responses[reply["id"]] = name, made.id

    def append(self, name: str) -> None:
        tree, branch, question = self.trees[name], self.any_line(), self.marker()
        tip = tree.branches.get(branch or "", tree.head)
        chosen = self.any_turn(name).id if not tip or self.random.random() < 0.2 else None
        guard = self.random.choice([None, None, tip, self.any_turn(name).id])
        body: Json = {"messages": messages((question,)), "history": "append"}
        parent = tree.turns[chosen or tip or ""]
        status = 409 if guard not in (None, tip) else None
        body |= {"state_id": chosen, "if_state": guard}
        self.turn(name, Turn("", (*parent.said, question), parent.id), branch, body, status)

    def history(self, name: str) -> tuple[str, ...]:
        """A turn's questions and one more, or an edit of them."""
        said = self.any_turn(name).said if self.trees[name].turns else ()
        kept = said[: self.random.choice([len(said), len(said), self.random.randint(0, len(said))])]
        return (*kept, self.marker())

    def whole(self, name: str) -> None:
        tree, said, branch = self.trees[name], self.history(name), self.any_line()
        guard = tree.branches.get(branch or "", tree.head) if self.is_cautious else None
        body: Json = {"messages": messages(said), "history": "full", "if_state": guard}
        self.turn(name, Turn("", said), branch, body, None)

    def anonymous(self, said: tuple[str, ...], **fields: object) -> Json | None:
        body = {"messages": messages(said), "max_tokens": len(REPLY), "n": 2} | fields
        try:
            return self.caller.call(CHAT, body | self.caller.sampling() | {"stream": False})
        except Unanswered:
            return None
        except Refused as refusal:
            require(f"a refusal ({refusal})", refusal.status, 503)
            return None

    def aside(self, _: str) -> None:
        """Requests outside any conversation, and the delete that takes them."""
        question = self.marker()
        self.anonymous((question,), prompt_cache_key=self.random.choice([None, "session"]))
        self.cached[ANONYMOUS].add(question)
        if self.random.random() < 0.5:
            self.observer.read("/delete_cached_states", {})
            self.check_erased(ANONYMOUS)

    def adopt(self, name: str) -> None:
        """Saves an anonymous request, with its other choice, into a conversation."""
        said, note = self.history(name), self.marker()
        chat = self.anonymous(said)

        def save() -> Json:
            body = {"conversation_id": name, "rid": chat and chat["id"], "metadata": {"note": note}}
            try:
                return self.caller.call("/save_snapshot", body)
            except Refused as refusal:
                # A kill or an eviction has taken the request.
                raise Unanswered if refusal.status == 404 else refusal from None

        def change(tree: Tree, id: str) -> None:
            tree.add(Turn(id, said), None)
            tree.save(id, tree.turns[id].number, note)

        if not (chat and self.apply(name, save, change, (*said, note))):
            self.cached[ANONYMOUS] |= set(said)

    def restore(self, name: str) -> None:
        id = self.any_turn(name).id

        def change(tree: Tree, _: str) -> None:
            if id not in tree.automatic and all(id != saved for saved, _ in tree.saves.values()):
                tree.pick(id)
            tree.head = id

        if self.change(name, "/restore_snapshot", {"state_id": id}, change):
            # As Engram's clients do: without saying that this is not the whole history.
            question = self.marker()
            said = (*self.trees[name].turns[id].said, question)
            self.turn(
                name,
                Turn("", said, id),
                None,
                {"messages": messages((question,)), "history": None},
                None,
            )

    def generate(self, name: str) -> None:
        parent, question = self.any_turn(name), self.marker()
        said = (*parent.said, question)
        sampling = {"temperature": 0, "logit_bias": self.caller.sampling()["logit_bias"]}
        body = {
            "turn_number": parent.number,
            "create_new_request": True,
            "sampling_params": sampling,
        }
        body |= {
            "conversation_id": name,
            "messages": messages((question,)),
            "max_new_tokens": len(REPLY),
        }
        key = next(self.keys) if self.is_cautious else None

        def change(tree: Tree, id: str) -> None:
            tree.add(Turn(id, said, parent.id), None)

        self.apply(
            name, lambda: self.caller.call("/restore_snapshot", body, once=key), change, said
        )

    def save(self, name: str) -> None:
        tree, turn, note = self.trees[name], self.any_turn(name), self.marker()
        by_id = turn.id != tree.head or self.random.random() < 0.5
        given = self.random.choice([None, self.random.randint(1, tree.last_number + 2), *BRANCHES])

        def change(tree: Tree, _: str) -> int | None:
            holder = tree.saves.get(given, (turn.id,))[0] if isinstance(given, int) else turn.id
            unsaved = tree.branches.get(str(given)) if given not in tree.saves else None
            strands = unsaved and unsaved not in tree.ancestry(turn.id)
            if (holder != turn.id or strands) and not by_id:
                return 409
            tree.save(turn.id, given or turn.number, note)
            return None

        body = {"state_id": turn.id if by_id else None, "metadata": {"note": note}}
        self.change(name, "/save_snapshot", body | (selector(given) if given else {}), change, note)

    def expire(self, name: str) -> None:
        turn, note = self.any_turn(name), self.marker()
        names: list[Name] = [turn.number, "brief"]
        given = self.random.choice(names)
        body = {"conversation_id": name, "state_id": turn.id, "ttl_seconds": TTL_SECONDS}

        def save_and_wait() -> Json:
            try:
                return self.caller.call(
                    "/save_snapshot", body | selector(given) | {"metadata": {"note": note}}
                )
            finally:
                time.sleep(2 * TTL_SECONDS)

        def change(tree: Tree, _: str) -> None:
            tree.save(turn.id, given, note)
            tree.expire(given)

        # Its text goes in the background.
        self.cached[name] |= self.held(name) | {note}
        self.apply(name, save_and_wait, change)
        self.forget_if_empty(name)

    def fork(self, name: str) -> None:
        turn, to = self.any_turn(name), self.random.choice(list(self.trees))
        branch = self.random.choice([*BRANCHES, *([None] if to != name else [])])
        given = branch or turn.number
        note = self.trees[name].saves.get(turn.number, (None, None))[1]

        def change(tree: Tree, _: str) -> int | None:
            holder = tree.branches.get(branch) if branch else tree.holder(turn.number)
            if holder or not branch and tree.turns:
                return None if holder == turn.id else 409
            if turn.id not in tree.turns:
                tree.add(Turn(turn.id, turn.said), branch, None if branch else turn.number)
            tree.save(turn.id, given, note)
            return None

        body = {"conversation_id": name, "turn_number": turn.number}
        body |= {"to_conversation_id": to, "to_branch_name": branch}
        self.cached[name] |= set(turn.said)
        self.apply(to, lambda: self.caller.call("/fork_snapshot", body), change, turn.said)

    def transfer(self, name: str) -> None:
        source, to = deepcopy(self.trees[name]), self.random.choice(list(self.trees))
        body = {"conversation_id": name, "text_only": self.random.random() < 0.3}

        def export_and_import() -> Json:
            replica, key = self.caller.replica, self.caller.key
            replica.up.wait()
            try:
                with replica.server.request("/export_snapshot", body, key) as response:
                    file = response.read()
                return replica.server.call(f"/import_snapshot?conversation_id={to}", file, key)
            except (OSError, HTTPException) as error:
                raise Unanswered from error
            except Refused as refusal:
                raise Unanswered if refusal.status == 503 else refusal from None

        self.apply(to, export_and_import, lambda tree, _: tree.take_in(source), (*self.held(name),))

    def delete(self, name: str) -> None:
        turn, recursive = self.any_turn(name), self.random.random() < 0.4
        branch = self.random.choice([None, None, *self.trees[name].branches])

        def change(tree: Tree, _: str) -> None:
            if branch:
                tree.delete_branch(branch)
                return
            later = [id for id in tree.turns if recursive and turn.id in tree.ancestry(id)]
            for id in later or [turn.id]:
                tree.erase(id)

        body = {"branch_name": branch} if branch else {"state_id": turn.id, "recursive": recursive}
        if self.change(name, "/delete_snapshot", body, change):
            self.check_erased(name)
        self.forget_if_empty(name)

    def forget_if_empty(self, name: str) -> None:
        if not self.trees[name].turns:
            self.wipe(name)

    def wipe(self, name: str) -> None:
        self.observer.read("/delete_conversation", {"conversation_id": name})
        self.trees[name] = Tree(self.retention)
        require("what a delete left", self.observer.picture(name), ([], []))
        self.stray.pop(name, None)
        self.check_erased(name)

    def check_erased(self, owner: str) -> None:
        """After a delete that was answered, which has taken all that `owner` had cached."""
        self.cached.pop(owner, None)
        alive = set[str]().union(
            *map(self.held, self.trees), *self.cached.values(), *self.stray.values()
        )
        self.observer.check_erased(self.planted - alive)
        self.tally["markers seen to be gone"] += len(self.planted - alive)
        self.planted &= alive
        for id, (name, turn) in list(self.responses.items()):
            if name == owner and turn not in self.trees[name].turns:
                del self.responses[id]
                if self.observer.is_stored(id):
                    raise Violation("a deleted turn's response is served", id)

    def finish(self) -> None:
        """Reads every turn, and then deletes everything."""
        for name, tree in self.trees.items():
            require_picture(self.observer.picture(name), tree)
            for turn in tree.turns.values():
                self.observer.check_transcript(name, turn, state_id=turn.id)
        self.observer.read("/delete_cached_states", {})
        self.cached.pop(ANONYMOUS, None)
        for name in self.trees:
            self.wipe(name)
        require("markers that were never looked for", self.planted, set())
