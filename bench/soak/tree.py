"""A conversation as the manual describes it: the reference that the server is held to."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

# A turn's number, or a branch's name.
Name = int | str


@dataclass
class Turn:
    id: str
    # The questions so far. Every reply is forced to be the same text.
    said: tuple[str, ...]
    parent: str | None = None
    number: int = 0
    rewritten: bool = False
    picked: bool = False


@dataclass
class Tree:
    retention: int
    turns: dict[str, Turn] = field(default_factory=dict)
    head: str | None = None
    branches: dict[str, str] = field(default_factory=dict)
    # Each save's turn, and the note in its metadata.
    saves: dict[Name, tuple[str, str | None]] = field(default_factory=dict)
    automatic: list[str] = field(default_factory=list)
    last_number: int = 0

    def ancestry(self, id: str | None) -> Iterator[str]:
        while id:
            yield id
            id = self.turns[id].parent

    def lines(self) -> list[str | None]:
        return [self.head, *self.branches.values()]

    def names(self, id: str) -> set[Name]:
        """Those under which a turn is listed as a snapshot."""
        turn = self.turns[id]
        names: set[Name] = {name for name, (saved, _) in self.saves.items() if saved == id}
        names |= {name for name, at in self.branches.items() if at == id}
        is_automatic = turn.picked and id in self.automatic + self.lines()
        return names | {turn.number} if is_automatic else names

    def holder(self, number: int) -> str | None:
        own = next((turn.id for turn in self.turns.values() if turn.number == number), None)
        return self.saves[number][0] if number in self.saves else own

    def next_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def continued(self, said: tuple[str, ...], tip: str | None) -> str | None:
        """The deepest turn that `said` goes on from. Ties go to the line, then to the latest."""
        starts = [it for it in self.turns.values() if said[:-1][: len(it.said)] == it.said]
        deepest = [it.id for it in starts if len(it.said) == max(len(it.said) for it in starts)]
        return next((id for id in [*self.ancestry(tip), *deepest[::-1]] if id in deepest), None)

    def add(self, turn: Turn, branch: str | None, number: int | None = None) -> None:
        tip = self.branches.get(branch or "", self.head)
        parent = turn.parent or self.continued(turn.said, tip)
        number = self.next_number() if number is None else number
        self.last_number = max(self.last_number, number)
        self.turns[turn.id] = Turn(
            turn.id, turn.said, parent or tip, number, bool(tip and not parent)
        )
        self.head = turn.id if not branch or not self.head else self.head

    def move_branch(self, branch: str, id: str) -> None:
        if save := self.saves.pop(branch, None):
            left = f"{branch}@{save[0][:8]}"
            self.saves[left], self.branches[left] = save, save[0]
        self.branches[branch] = id

    def pick(self, id: str) -> None:
        self.turns[id].picked = True
        self.automatic = [*(it for it in self.automatic if it != id), id][-self.retention :]

    def unlist(self, id: str) -> None:
        self.automatic = [it for it in self.automatic if it != id]

    def save(self, id: str, name: Name, note: str | None) -> None:
        if isinstance(name, str):
            self.branches[name] = id
        else:
            if (holder := self.holder(name)) != id:
                if holder:
                    self.free(holder, name)
                self.turns[id].number, self.last_number = name, max(self.last_number, name)
            self.unlist(id)
        self.saves[name] = id, note

    def free(self, id: str, number: int) -> None:
        self.saves.pop(number, None)
        turn = self.turns[id]
        saved = sorted(it for it in self.names(id) if isinstance(it, int) and it in self.saves)
        spare = [it for it in [turn.number, *saved] if it != number]
        turn.number, turn.picked = spare[0] if spare else self.next_number(), False
        self.unlist(id)

    def erase(self, id: str) -> None:
        """Whatever pointed at it goes to its parent."""
        heir = self.turns.pop(id).parent
        for turn in self.turns.values():
            turn.parent = heir if turn.parent == id else turn.parent
        moved = {name: heir if at == id else at for name, at in self.branches.items()}
        self.branches = {name: at for name, at in moved.items() if at}
        self.saves = {name: save for name, save in self.saves.items() if save[0] != id}
        self.head = heir if self.head == id else self.head
        self.unlist(id)

    def delete_branch(self, branch: str) -> None:
        self.saves.pop(branch, None)
        for id in list(self.ancestry(self.branches.pop(branch))):
            if (
                self.names(id)
                or id == self.head
                or any(it.parent == id for it in self.turns.values())
            ):
                break
            self.erase(id)

    def expire(self, name: Name) -> None:
        id, _ = self.saves.pop(name)
        if isinstance(name, str):
            del self.branches[name]
        else:
            self.turns[id].picked = False
        if not self.names(id) and not any(id in self.ancestry(line) for line in self.lines()):
            self.erase(id)

    def take_in(self, other: "Tree") -> None:
        """An import of all that `other` has. Its snapshots become saves."""
        theirs = [it.number for it in other.turns.values()] + list(other.saves)
        self.last_number = max(self.last_number, *(it for it in theirs if isinstance(it, int)))
        for turn in (it for it in other.turns.values() if it.id not in self.turns):
            number = self.next_number() if self.holder(turn.number) else turn.number
            parent = turn.parent or self.continued(turn.said, self.head)
            self.turns[turn.id] = replace(turn, parent=parent, number=number, picked=False)
            for name in other.names(turn.id) - set(other.branches):
                if name == turn.number or isinstance(name, int) and not self.holder(name):
                    note = other.saves.get(name, (turn.id, None))[1]
                    self.saves[number if name == turn.number else name] = turn.id, note
        order = list(other.turns)
        for branch, id in sorted(other.branches.items(), key=lambda it: (order.index(it[1]), it)):
            ours, note = self.branches.get(branch), other.saves.get(branch, (id, None))[1]
            if not ours or ours in self.ancestry(id) and ours != id:
                self.move_branch(branch, id)
                self.save(id, branch, note)
            elif id not in self.ancestry(ours):
                self.save(id, f"{branch}@{id[:8]}", note)
        if not self.head or self.head in self.ancestry(other.head):
            self.head = other.head or self.head
        elif other.head and other.head not in self.ancestry(self.head):
            self.branches.setdefault(f"imported-{other.head[:8]}", other.head)
