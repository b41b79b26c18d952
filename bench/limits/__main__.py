"""Goes past each limit of docs/api.md, measures the cost below it, and waits out the time limits.

Prints Markdown tables. Fails on a refusal that is unclear or over a cap, on a cost that grows
much faster than its input, and on a case that holds up a bystander. The model is tiny, so that the
figures are the server's own. SmolLM2 then shows how soon a tenant gets one of another's slots.
"""

import argparse
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from ..lab import DEV_CACHE, SNAPSERVE, Lab
from ..page import table
from ..process import Failure, program
from .bystander import Bystander
from .costs import costs, extremes
from .parking import beside_endless_replies
from .refusals import refusals
from .server import Server
from .silences import silences


def show(rows: Iterator[list[str]]) -> None:
    print(table(next(rows), rows), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/limits", description=__doc__)
    parser.add_argument("--snapserve", type=program, default=SNAPSERVE)
    binary = parser.parse_args().snapserve
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < 8192:
        raise Failure(f"this needs 8,192 open files, and `ulimit -Hn` is {most_files}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    faults: list[str] = []
    bystander = Bystander(faults)
    with TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        lab = Lab(binary, 1, DEV_CACHE / "bench/models", Path(folder, "stores"))
        with lab.experiment():
            waits = pool.submit(silences, Server(lab.ours_small(1, "quiet")), bystander, faults)
            show(refusals(lab.ours_small(1, "past"), bystander, faults))
            show(costs(lab.ours_small(1, "below"), bystander, faults))
            show(extremes(lab.ours_small(1, "at"), bystander, faults))
            show(iter(waits.result()))
            show(bystander.rows())
            show(beside_endless_replies(Server(lab.ours(lab.smollm2, "parking")), faults))
    if faults:
        raise Failure("\n".join(faults))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"limits: {failure}")
