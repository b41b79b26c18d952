"""Every experiment by name. Each yields its results under keys that the page reads."""

from collections.abc import Callable, Iterator
from pathlib import Path

from . import checkpoints, crowds, durability, fleet, growth, memory, speed, turns
from .durability import compared
from .lab import Lab, Samples
from .process import Failure
from .servers import Conversation

LENGTH = 4000
LENGTHS = [512, 2048, 7500]
STORE_SIZES = [1000, 100_000]

Results = Iterator[tuple[str, Samples]]

# These share one conversation of LENGTH tokens on SmolLM2, whose making is the first.
SHARED = ["prefill", "turn", "restore", "save", "sixteen", "gaps"]


def shared(lab: Lab, wanted: list[str]) -> Results:
    arena = turns.Arena(lab, lab.smollm2, ["default", "separate", "unfused"])
    start, prefill = arena.prefill("start", LENGTH, None)

    steps: dict[str, Callable[[], Samples]] = {
        "prefill": lambda: prefill,
        "turn": lambda: arena.turns(start, arena.without_ram_tier(), rounds=9),
        "restore": lambda: arena.restores(start, rounds=9),
        "save": lambda: arena.saves(start, rounds=9),
        "sixteen": lambda: crowds.sixteen(arena, start, rounds=1),
        "gaps": lambda: crowds.gaps(arena, start, rounds=2),
    }
    return ((name, step()) for name, step in steps.items() if name in wanted)


def lengths(lab: Lab, model: str) -> Results:
    if model == "hybrid":
        arena = turns.Arena(lab, lab.hybrid, ["default"])
    else:
        arena = turns.Arena(lab, lab.smollm2, ["default", "unfused"])
    for key, samples in turns.ladder(arena, LENGTHS, rounds=3).items():
        yield f"{model}/{key}", samples


ALONE: dict[str, Callable[[Lab], Results]] = {
    "speed-f16": lambda lab: speed.measure(lab, "speed-f16", lab.smollm2),
    "speed-q4": lambda lab: speed.measure(lab, "speed-q4", lab.quantised),
    "speed-hybrid": lambda lab: speed.measure(lab, "speed-hybrid", lab.hybrid),
    "smollm2": lambda lab: lengths(lab, "smollm2"),
    "hybrid": lambda lab: lengths(lab, "hybrid"),
    "regenerate": lambda lab: iter([("regenerate", turns.regenerate(lab, LENGTH))]),
    "fleet": lambda lab: iter([("fleet", fleet.costs(lab, LENGTH, rounds=5))]),
    "memory": lambda lab: iter([("memory", growth.memory(lab, conversations=40))]),
    "scale": lambda lab: iter([("scale", growth.scale(lab, STORE_SIZES, rounds=21))]),
}


def against_baseline(lab: Lab) -> Results:
    arena = turns.Arena(lab, lab.smollm2, [])
    start, _ = arena.prefill("start", LENGTH, None)
    steps: dict[str, Callable[[], Samples]] = {
        "turn": lambda: durability.named_turns(arena, start, rounds=61),
        "save": lambda: arena.saves(start, rounds=21),
        "resumed": lambda: durability.resumed_turns(arena, start, rounds=21),
        # Without saves, which would make a turn durable on any build.
        "sixteen": lambda: crowds.sixteen(arena, start, rounds=5, save=False),
    }
    return ((f"baseline/{name}", compared(step(), "baseline")) for name, step in steps.items())


def hybrid_save(lab: Lab) -> Results:
    arena = turns.Arena(lab, lab.hybrid, ["default"])
    start, _ = arena.prefill("start", LENGTHS[0], None)
    yield "hybrid-save", compared(arena.saves(start, rounds=15), "default")


def state_costs(lab: Lab, name: str, model: Path, lengths: list[int]) -> Results:
    """Restores, and resumed turns from each tier, with more rounds than the page's tables have."""
    arena = turns.Arena(lab, model, ["default"])
    conversations: list[Conversation] = []
    for length in lengths:
        after = conversations[-1] if conversations else None
        conversations.append(arena.prefill(f"tokens-{length}", length, after)[0])
    twin = arena.without_ram_tier()
    for length, conversation in zip(lengths, conversations, strict=True):
        yield f"{name}/{length}/restore", arena.restores(conversation, rounds=15)
        yield f"{name}/{length}/turn", arena.turns(conversation, twin, rounds=9, only_ours=True)


def capped(lab: Lab) -> Results:
    if not lab.cgroup:
        raise Failure("--only capped needs --cgroup")
    yield "capped", memory.capped(lab, lab.cgroup, conversations=12, tokens=6000)


# These only print their results. The page has no table for them.
PRINTED: dict[str, Callable[[Lab], Results]] = {
    "baseline": against_baseline,
    "hybrid-save": hybrid_save,
    "long": lambda lab: iter([("long", durability.long_conversation(lab, 2000, rounds=21))]),
    "idle": lambda lab: iter([("idle", durability.crowded_disk(lab, clients=60, follow_ups=5))]),
    "moves": lambda lab: state_costs(lab, "smollm2", lab.smollm2, [LENGTH]),
    "moves-quantised": lambda lab: state_costs(lab, "quantised", lab.quantised, [2000, 8000]),
    "footprint": lambda lab: iter([("footprint", memory.footprint(lab, lab.smollm2, LENGTH))]),
    "keeping": lambda lab: iter([("keeping", memory.keeping(lab, lab.smollm2, (500, 16_000), 15))]),
    "capped": capped,
    "checkpoints": lambda lab: iter([("checkpoints", checkpoints.cold_prefill(lab, 16_000, 2))]),
}

FOR_THE_PAGE = [*SHARED, *ALONE]
NAMES = [*FOR_THE_PAGE, *PRINTED]
WITHOUT_LLAMA_SERVER = {"baseline", "long", "idle", "checkpoints", "footprint", "keeping", "capped"}


def run(lab: Lab, wanted: list[str]) -> Results:
    if any(name in wanted for name in SHARED):
        with lab.experiment():
            yield from shared(lab, wanted)
    for name, experiment in (ALONE | PRINTED).items():
        if name in wanted:
            with lab.experiment():
                yield from experiment(lab)
