"""Gives each agent a task that needs a tool call, and measures how much of its prompts is reused.

Prints a Markdown table. Fails if a task is not completed, or a figure misses its aim.
"""

import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ..lab import DEV_CACHE, SNAPSERVE, Lab
from ..page import table
from ..process import Failure, expect, program
from .checks import Figure, complete_task, measure_reuse
from .models import MEASURED, write_measured
from .programs import AGENTS

HEADER = ["Agent", "Model", "Step", "Prompt", "Changed", "Computed", "Excess", "Matching reused"]


def finish_install() -> None:
    """Runs the install scripts that were held back while there was a network."""
    with TemporaryDirectory() as home:
        command = ["npm", "rebuild", "--offline", "--prefix", str(DEV_CACHE / "agents")]
        environment = {"HOME": home, "PATH": os.environ["PATH"]}
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)


def cells(figure: Figure) -> list[str]:
    if not figure.reused:
        return [f"{figure.prompt:,}", "", f"{figure.computed:,}", "", ""]
    counts = figure.prompt, figure.changed, figure.computed, figure.excess
    return [*(f"{count:,}" for count in counts), f"{figure.share:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-agents", description=__doc__)
    parser.add_argument("--snapserve", type=program, default=SNAPSERVE)
    parser.add_argument("--only", choices=[agent.program for agent in AGENTS])
    # The tokenizer is downloaded, so the models are written before the network is taken away.
    parser.add_argument("--write-models", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write_models:
        with TemporaryDirectory() as folder:
            write_measured(Lab(options.snapserve, 1, DEV_CACHE / "bench/models", Path(folder)))
        return

    expect("the list of network interfaces", [name for _, name in socket.if_nameindex()], ["lo"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    finish_install()
    rows, misses = [], []
    for agent in (it for it in AGENTS if options.only in (None, it.program)):
        complete_task(agent, options.snapserve)
        print(f"{agent.name} completed its task", file=sys.stderr)
        for kind, model in MEASURED.items():
            for step, figure, is_met in measure_reuse(agent, options.snapserve, model):
                rows.append([agent.name, kind, step, *cells(figure)])
                print(*rows[-1], sep=", ", file=sys.stderr)
                if not is_met:
                    misses.append(f"{agent.name}, {kind}, {step.lower()}: {figure}")
    print(table(HEADER, rows))
    if misses:
        raise Failure("\n".join(["these figures miss their aims:", *misses]))


try:
    main()
except Failure as failure:
    sys.exit(f"check-agents: {failure}")
