"""snapserve's plug-in for SGLang. It describes the model in a file, and on a socket beside that it
takes a prefix's state out of SGLang's cache and puts it back."""

import json
import os
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .model import describe

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

# The state's hooks are SGLang's internals, so they are used only where they were tested.
KNOWN_VERSIONS = ["1.0.1"]
SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
FOLDER = Path(__file__).parents[1]


def register() -> None:
    HookRegistry.register(f"{SCHEDULER}.__init__", attach, HookType.AFTER)


def attach(_result: None, scheduler: "Scheduler", *_arguments: object, **_options: object) -> None:
    """Runs in each rank, once its model is loaded. SGLang starts whatever fails here."""
    report: dict[str, object] = {}
    try:
        report["model"] = describe(scheduler)
        report["state"] = serve_state(scheduler)
    except NotImplementedError as obstacle:
        report["obstacle"] = str(obstacle)
    except Exception as error:
        traceback.print_exc()
        report["obstacle"] = f"it failed with {error!r}"
    partial = FOLDER / f"report.{os.getpid()}"
    partial.write_text(json.dumps(report))
    partial.replace(FOLDER / "report.json")


def serve_state(scheduler: "Scheduler") -> dict[str, object]:
    if sglang.__version__ not in KNOWN_VERSIONS:
        known = ", ".join(KNOWN_VERSIONS)
        raise NotImplementedError(f"it knows SGLang {known}, and this is {sglang.__version__}")
    from .cache import Cache
    from .channel import Server

    cache = Cache(scheduler)
    description = cache.describe()
    Server(FOLDER / "socket", scheduler, cache).start()
    return description
