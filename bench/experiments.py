"""Every experiment by name. Each yields its results under keys that the page reads."""

from collections.abc import Callable, Iterator
from functools import partial

from . import agent_turns, checkpoints, crowds, durability, fleet, growth, memory, speed, turns
from .durability import compared
from .lab import Lab, Samples
from .process import Failure

LENGTH = 4000

Results = Iterator[tuple[str, Samples]]

# These need a peer.
FOR_THE_PAGE: dict[str, Callable[[Lab], Results]] = {
    **{name: partial(speed.measure, name=name) for name in speed.SUBJECTS},
    "passes": lambda lab: iter([("passes", speed.small_passes(lab, rounds=15))]),
}


def beside_a_stream(lab: Lab) -> Results:
    arena = turns.Arena(lab, lab.smollm2, [])
    yield "gaps", crowds.gaps(arena, arena.prefill("start", LENGTH)[0], rounds=2)


def against_baseline(lab: Lab) -> Results:
    arena = turns.Arena(lab, lab.smollm2, [])
    start, prefill = arena.prefill("start", LENGTH)
    steps: dict[str, Callable[[], Samples]] = {
        "prefill": lambda: prefill,
        "turn": lambda: durability.named_turns(arena, start, rounds=61),
        "save": lambda: arena.saves(start, rounds=21),
        "resumed": lambda: durability.resumed_turns(arena, start, rounds=21),
        # Without saves, which would make a turn durable on any build.
        "sixteen": lambda: crowds.sixteen(arena, start, rounds=5, save=False),
    }
    return ((f"baseline/{name}", compared(step(), "baseline")) for name, step in steps.items())


def capped(lab: Lab) -> Results:
    if not lab.cgroup:
        raise Failure("--only capped needs --cgroup")
    yield "capped", memory.capped(lab, lab.cgroup, conversations=12, tokens=6000)


def written(lab: Lab) -> Results:
    for model in lab.hybrid, lab.qwen35:
        yield f"written/{model.stem}", checkpoints.hybrid_turns(lab, model)
    yield "written/window", checkpoints.window_turns(lab)
    yield "reserved/window", checkpoints.window_memory(lab, 32_768)


def checkpointed(lab: Lab) -> Results:
    for model in lab.hybrid, lab.qwen35:
        yield f"checkpoints/{model.stem}", checkpoints.cold_prefill(lab, model, 2000, rounds=7)


def agent(lab: Lab) -> Results:
    model = lab.tiny_hybrid(vocabulary=49_152)
    yield "agent", agent_turns.agent_turn(lab, model, (5000, 50_000), rounds=21)


# These only print their results. The page has no table for them.
PRINTED: dict[str, Callable[[Lab], Results]] = {
    "baseline": against_baseline,
    "long": lambda lab: iter([("long", durability.long_conversation(lab, 2000, rounds=21))]),
    "resent": lambda lab: iter([("resent", durability.changing_prompt(lab, [200, 2000]))]),
    "idle": lambda lab: iter([("idle", durability.crowded_disk(lab, clients=60, follow_ups=5))]),
    "footprint": lambda lab: iter([("footprint", memory.footprint(lab, lab.smollm2, LENGTH))]),
    "keeping": lambda lab: iter([("keeping", memory.keeping(lab, lab.smollm2, (500, 16_000), 15))]),
    "capped": capped,
    "gaps": beside_a_stream,
    "fleet": lambda lab: iter([("fleet", fleet.costs(lab, LENGTH, rounds=5))]),
    "memory": lambda lab: iter([("memory", growth.memory(lab, conversations=40))]),
    "scale": lambda lab: iter([("scale", growth.scale(lab, [1000, 100_000], rounds=21))]),
    "checkpoints": checkpointed,
    "written": written,
    "agent": agent,
}

NAMES = [*FOR_THE_PAGE, *PRINTED]


def run(lab: Lab, wanted: list[str]) -> Results:
    for name, experiment in (FOR_THE_PAGE | PRINTED).items():
        if name in wanted:
            with lab.experiment():
                yield from experiment(lab)
