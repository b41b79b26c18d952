"""Every experiment by name. Each yields its results under keys that the page reads."""

from collections.abc import Callable, Iterator

from . import crowds, fleet, growth, turns
from .lab import Lab, Samples

LENGTH = 4000
LENGTHS = [512, 2048, 7500]
STORE_SIZES = [1000, 100_000]

Results = Iterator[tuple[str, Samples]]

# These share one conversation of LENGTH tokens on SmolLM2, whose making is the first.
SHARED = ["prefill", "turn", "restore", "save", "decode", "streams", "sixteen", "gaps"]


def shared(lab: Lab, wanted: list[str]) -> Results:
    arena = turns.Arena(lab, lab.smollm2, ["default", "separate", "unfused"])
    start, prefill = arena.prefill("start", LENGTH, None)

    steps: dict[str, Callable[[], Samples]] = {
        "prefill": lambda: prefill,
        "turn": lambda: arena.turns(start, arena.without_ram_tier(), rounds=9),
        "restore": lambda: arena.restores(start, rounds=9),
        "save": lambda: arena.saves(start, rounds=9),
        "decode": lambda: crowds.streams(arena, start, count=1, rounds=3),
        "streams": lambda: crowds.streams(arena, start, count=4, rounds=1),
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
    "smollm2": lambda lab: lengths(lab, "smollm2"),
    "hybrid": lambda lab: lengths(lab, "hybrid"),
    "regenerate": lambda lab: iter([("regenerate", turns.regenerate(lab, LENGTH))]),
    "fleet": lambda lab: iter([("fleet", fleet.costs(lab, LENGTH, rounds=5))]),
    "memory": lambda lab: iter([("memory", growth.memory(lab, conversations=40))]),
    "scale": lambda lab: iter([("scale", growth.scale(lab, STORE_SIZES, rounds=21))]),
}

NAMES = [*SHARED, *ALONE]


def run(lab: Lab, wanted: list[str]) -> Results:
    if any(name in wanted for name in SHARED):
        with lab.experiment():
            yield from shared(lab, wanted)
    for name, experiment in ALONE.items():
        if name in wanted:
            with lab.experiment():
                yield from experiment(lab)
