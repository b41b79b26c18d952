"""What a conversation may hold, given all that its client was told. Nothing here does I/O.

A request without an answer may or may not have applied, so each fact is a set of possibilities.
Replies narrow a set, and a reply that fits none of its members is a violation.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ..process import Failure

# A conversation's questions, in order. Every reply is forced to be the same text.
History = tuple[str, ...]
Fits = Callable[[History], bool]


class Violation(Failure):
    def __init__(self, kind: str, detail: object) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Unsent(Violation):
    """No violation yet, for as long as a replica may still have to send what is missing."""


def includes(histories: Collection[History], starts: Collection[History]) -> bool:
    """Whether one of the histories begins with one of the starts."""
    return any(history[: len(start)] == start for history in histories for start in starts)


@dataclass
class Save:
    histories: set[History]
    # Whether it was answered or has been seen since. From then on it must be there.
    certain: bool
    state_id: str | None = None


@dataclass
class Conversation:
    name: str
    # Whether replicas share it through a bucket.
    shared: bool
    # Whether its client sends idempotency keys, and so learns how each change went.
    keyed: bool
    # The history that the client builds on when it sends a whole one.
    told: History = ()
    # The empty history stands for a conversation that the server does not know.
    heads: set[History] = field(default_factory=lambda: {()})
    # Whether the last turn may have gone unrecorded, so that an append may get 409.
    blocked: bool = False
    # The heads from before an unrecorded turn. A save may name one, but no append may follow one.
    older: set[History] = field(default_factory=set)
    # The histories that an automatic turn may hold, and those that the listing must show.
    turns: set[History] = field(default_factory=set)
    listed: set[History] = field(default_factory=set)
    # Whether a restore has come after the latest turn, which then need not be the head.
    rewound: bool = False
    # The numbers that turns were answered with. With keys, no other may be listed.
    numbers: set[int] = field(default_factory=set)
    # Without a bucket: the unanswered appends since anything else may have moved the head.
    doubtful: set[History] = field(default_factory=set)
    saves: dict[str, Save] = field(default_factory=dict)
    # Turns that may still reach the bucket. Each becomes the head if it then extends the head.
    late: set[History] = field(default_factory=set)
    # The latest answered turn, if it may be late, until an append shows where it went.
    unconfirmed: set[History] = field(default_factory=set)
    # Answered turns that an append passed over. Each must end up in a `diverged-` branch.
    diverged: list[set[History]] = field(default_factory=list)

    @property
    def lags(self) -> bool:
        """Whether its writes can reach the bucket late."""
        return self.shared and not self.keyed

    def possible_heads(self) -> set[History]:
        return self.heads | {turn for turn in self.late if includes([turn], self.heads)}

    def see_heads(self, heads: set[History]) -> None:
        # An unanswered append that the head does not include has not applied, and never may.
        self.turns -= {it for it in self.doubtful if not includes(heads, [it])}
        self.heads, self.blocked, self.older, self.doubtful = set(heads), False, set(), set()

    def appended(self, question: str, fits: Fits, in_outage: bool) -> None:
        possible = self.possible_heads()
        bases = {head for head in possible if head and fits((*head, question))}
        if not bases:
            raise Violation("a turn lost or applied twice", f"the head is none of {possible}")
        if self.unconfirmed and not includes(bases, self.unconfirmed):
            self.diverged.append(self.unconfirmed)
        turns = {(*head, question) for head in bases}
        self.told = min(turns)
        if in_outage:
            self.perhaps(turns)
            self.unconfirmed = turns
            return
        self.see_heads(bases)
        self.heads, self.unconfirmed, self.rewound = set(turns), set(), False
        self.late -= bases
        self.turns |= turns
        # A folder evicts automatic turns, all but the head. A bucket has room for all.
        self.listed = (self.listed if self.shared else set()) | {self.told}

    def replaced(self, history: History, recorded: bool) -> None:
        """A full-history turn was answered, with a `state_id` or without."""
        self.told, self.blocked, self.doubtful = history, not recorded, set()
        self.turns.add(history)
        if self.lags:
            # It never waits for a bucket that has just failed, so it may be late at any time.
            self.perhaps({history})
            self.unconfirmed = {history} if recorded else self.unconfirmed
        elif recorded:
            self.heads, self.older, self.rewound = {history}, set(), False
            self.listed = (self.listed if self.shared else set()) | {history}
        else:
            self.older |= self.heads
            # If no turn was ever recorded, the conversation may still be unknown.
            self.heads, self.listed = {history} | (self.heads & {()}), set()

    def saved(self, branch: str, state_id: str, fits: Fits) -> None:
        possible = self.possible_heads() | self.older
        named = set(filter(fits, possible))
        if not named:
            raise Violation("a save of another turn than the head", f"it is none of {possible}")
        self.saves[branch] = Save(named, True, state_id)
        # A save leaves the head alone, so a late turn that was made on that head may still move it.
        if not self.lags:
            self.see_heads(named)
            self.told = min(named)

    def restored(self, histories: set[History]) -> None:
        # As after a save, the head may be the very one that a late turn was made on.
        self.heads = histories | (self.heads & self.late)
        self.told, self.blocked, self.older, self.doubtful = min(histories), False, set(), set()
        self.listed, self.rewound = self.listed if self.shared else set(), True

    def perhaps(self, histories: set[History], append: bool = False) -> None:
        """A request that would make one of these the head may or may not have applied."""
        self.heads = self.possible_heads() | histories
        self.turns |= histories
        if self.shared:
            self.late |= histories
        else:
            self.listed, self.doubtful = set(), self.doubtful | histories if append else set()
