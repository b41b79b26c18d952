"""Goes past each limit of docs/api.md, measures the cost below it, and waits out the time limits.

Prints Markdown tables. Fails on a refusal that is unclear or over a cap, and on a cost that grows
much faster than its input. The model is tiny, so that the figures are the server's own.
"""

import argparse
import os
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from ..lab import DEV_CACHE, ROOT, Lab
from ..process import Failure
from .costs import costs, extremes
from .refusals import refusals
from .server import Server
from .silences import silences


def show(rows: Iterator[list[str]]) -> None:
    for at, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if at == 0:
            print("|---" + "|--:" * (len(row) - 1) + "|")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/limits", description=__doc__)
    parser.add_argument("--snapserve", type=Path, default=ROOT / "target/release/snapserve")
    binary = parser.parse_args().snapserve.resolve()
    if not (binary.is_file() and os.access(binary, os.X_OK)):
        parser.error(f"{binary} is not a program")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < 8192:
        raise Failure(f"this needs 8,192 open files, and `ulimit -Hn` is {most_files}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    faults: list[str] = []
    with TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        lab = Lab(binary, 1, DEV_CACHE / "bench/models", Path(folder, "stores"))
        with lab.experiment():
            waits = pool.submit(silences, Server(lab.ours_small(1, "quiet")), faults)
            show(refusals(lab.ours_small(1, "past"), faults))
            show(costs(lab.ours_small(1, "below"), faults))
            show(extremes(lab.ours_small(1, "at"), faults))
            show(iter(waits.result()))
    if faults:
        raise Failure("\n".join(faults))


try:
    main()
except Failure as failure:
    sys.exit(f"limits: {failure}")
