"""Every experiment by name. Each yields its results under keys that the page reads."""

from collections.abc import Callable, Iterator
from pathlib import Path

from . import agent_turns, checkpoints, crowds, durability, fleet, growth, memory, speed, turns
from .durability import compared
from .lab import Lab, Samples
from .process import Failure
from .servers import PEER_SETTINGS

LENGTH = 4000
# For each experiment, what the page calls its model, and the lengths of its conversations.
LADDERS = {
    "smollm2": ("SmolLM2, F16", [512, 2048, LENGTH]),
    "quantised": ("0.6B, Q4_K_M", [2000, 8000]),
    "hybrid": ("350M hybrid, F16", [512, 2048, LENGTH]),
}
STORE_SIZES = [1000, 100_000]

Results = Iterator[tuple[str, Samples]]


def ladder(lab: Lab, name: str, model: Path, settings: list[str]) -> Results:
    arena = turns.Arena(lab, model, settings)
    conversations = arena.grow(LADDERS[name][1])
    twin = arena.without_ram_tier()
    for conversation in conversations:
        key = f"{name}/{len(conversation.tokens)}"
        yield f"{key}/turn", arena.turns(conversation, twin, rounds=21)
        yield f"{key}/restore", arena.restores(conversation, rounds=11)
        yield f"{key}/save", arena.saves(conversation, rounds=3)
    if name == "smollm2":
        yield "sixteen", crowds.sixteen(arena, conversations[-1], rounds=1)
        yield "gaps", crowds.gaps(arena, conversations[-1], rounds=2)


FOR_THE_PAGE: dict[str, Callable[[Lab], Results]] = {
    "speed-f16": lambda lab: speed.measure(lab, "speed-f16", lab.smollm2),
    "speed-q4": lambda lab: speed.measure(lab, "speed-q4", lab.qwen3),
    "speed-hybrid": lambda lab: speed.measure(lab, "speed-hybrid", lab.hybrid),
    "smollm2": lambda lab: ladder(lab, "smollm2", lab.smollm2, list(PEER_SETTINGS)),
    "quantised": lambda lab: ladder(lab, "quantised", lab.qwen3, ["default"]),
    "hybrid": lambda lab: ladder(lab, "hybrid", lab.hybrid, ["default"]),
    "regenerate": lambda lab: iter([("regenerate", turns.regenerate(lab, LENGTH))]),
    "fleet": lambda lab: iter([("fleet", fleet.costs(lab, LENGTH, rounds=5))]),
    "memory": lambda lab: iter([("memory", growth.memory(lab, conversations=40))]),
    "scale": lambda lab: iter([("scale", growth.scale(lab, STORE_SIZES, rounds=21))]),
}


def against_baseline(lab: Lab) -> Results:
    arena = turns.Arena(lab, lab.smollm2, [])
    start, prefill = arena.prefill("start", LENGTH, None)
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
    "checkpoints": checkpointed,
    "written": written,
    "agent": agent,
}

NAMES = [*FOR_THE_PAGE, *PRINTED]
WITHOUT_LLAMA_SERVER = {
    "baseline",
    "long",
    "resent",
    "idle",
    "checkpoints",
    "written",
    "agent",
    "footprint",
    "keeping",
    "capped",
}


def run(lab: Lab, wanted: list[str]) -> Results:
    for name, experiment in (FOR_THE_PAGE | PRINTED).items():
        if name in wanted:
            with lab.experiment():
                yield from experiment(lab)
