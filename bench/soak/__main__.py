"""Keeps a server under mixed traffic and faults, and fails on a wrong answer, a lost save, an error
that the manual does not promise, or growth. With --history it kills the server itself instead, and
fails if anything that a client was told is lost or applied twice."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Event

from ..lab import DEV_CACHE, SNAPSERVE, Lab
from ..process import Failure, Process, expect, program
from . import kills
from .client import Client, total
from .faults import Disk, Faults
from .levels import SPARED, STRETCHES, Levels
from .oracle import Oracle

CLIENTS, ACTIONS_A_SECOND, SECONDS_BETWEEN_FAULTS = 6, 2, 5
# More clients than slots, and budgets so small that every tier is used and evicted from.
FLAGS = ["--enable-memory-saver", "--max-warm-memory-gb", "0.006", "--max-disk-gb", "0.05"]
DISK_MEGABYTES = 96


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--snapserve", type=program, default=SNAPSERVE)
    parser.add_argument("--minutes", type=float, default=30, help="(default: 30)")
    history = parser.add_argument_group("the history check")
    history.add_argument("--history", nargs="*", choices=kills.SETUPS, help="(default: both)")
    history.add_argument("--kills", type=int, default=1000, help="for each (default: 1000)")
    history.add_argument("--seed", type=int, default=0, help="(default: 0)")
    return parser.parse_args()


def run(clients: list[Client], faults: Faults, levels: Levels, seconds: float) -> None:
    began, failed = time.monotonic(), Event()

    def stretch() -> int:
        return int((time.monotonic() - began) / seconds * STRETCHES)

    def repeat(step: Callable[[], None], period: float) -> None:
        while stretch() < STRETCHES and not failed.is_set():
            due = time.monotonic() + period
            step()
            failed.wait(due - time.monotonic())

    def disturb() -> None:
        """Levels are read between faults, when the worker is there and the filler is not."""
        for _ in range(SECONDS_BETWEEN_FAULTS):
            time.sleep(1)
            levels.sample(stretch())
        faults.strike(spare_worker=stretch() in SPARED)

    with ThreadPoolExecutor(len(clients) + 1) as pool:
        jobs = [pool.submit(repeat, client.act, 1 / ACTIONS_A_SECOND) for client in clients]
        try:
            for job in as_completed([*jobs, pool.submit(repeat, disturb, 0)]):
                job.result()
        finally:
            failed.set()


def crash_and_check(server: Process, clients: list[Client]) -> None:
    assert server.child
    server.child.kill()
    server.start(*FLAGS)
    for client in clients:
        for conversation in client.archive + client.conversations:
            client.check_saves(conversation)
    expect("what is damaged", server.call("/verify_snapshots", {})["damaged"], [])


def delete_everything(server: Process, clients: list[Client]) -> None:
    """The budget alone would keep the disk flat, so this looks for files that nothing owns."""
    names = {it["conversation_id"] for it in server.call("/list_conversations")["conversations"]}
    # One whose only turn was abandoned is not listed, but has a cached prefix.
    names |= {it.name for client in clients for it in client.conversations}
    for name in names:
        server.call("/delete_conversation", {"conversation_id": name})
    server.stop()
    expect("what is left", [file.name for file in (server.folder / "objects").iterdir()], [])


def listed(tally: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in sorted(tally.items()))


def soak(lab: Lab, minutes: float) -> None:
    model = lab.tiny_hybrid()
    disk = Disk(lab.scratch / "disk", DISK_MEGABYTES)
    server, oracle = lab.ours(model, "disk/store"), Oracle(lab.ours(model, "oracle"))
    server.log = lab.scratch / "server.log"
    server.start(*FLAGS)
    oracle.server.start("--no-enable-snapshot-persistence")
    expect("what varies with the batch", server.call("/server_info")["batch_variance_cause"], None)
    clients = [Client(number, server, oracle, disk) for number in range(CLIENTS)]
    faults, levels = Faults(server, disk), Levels(server, disk)

    run(clients, faults, levels, minutes * 60)
    crash_and_check(server, clients)

    caught = sum(oracle.controls)
    print(f"Faults: {listed(faults.tally)}\nTraffic: {listed(total(clients))}")
    print(f"Answers: {oracle.checked:,}, all equal to the oracle's")
    print(f"Controls: {caught} of {len(oracle.controls)} caught\n\n{levels.table(minutes)}")
    if caught < 0.9 * len(oracle.controls):
        raise Failure("the oracle cannot tell one conversation from another")
    levels.expect_flat()
    delete_everything(server, clients)


def check_history(lab: Lab, setups: list[str], count: int, seed: int) -> None:
    violations = 0
    for setup in setups:
        with lab.running:
            violations += kills.check(lab, setup, count, seed)
    if violations:
        raise Failure(f"{violations} violations")


def main() -> None:
    given = arguments()
    # Not in /tmp, which may be no real disk.
    scratch = Path(tempfile.mkdtemp(prefix="soak-", dir=DEV_CACHE))
    lab = Lab(given.snapserve, 1, DEV_CACHE / "bench" / "models", scratch)
    try:
        with lab.running:
            if given.history is None:
                soak(lab, given.minutes)
            else:
                check_history(lab, given.history or kills.SETUPS, given.kills, given.seed)
    except Failure as failure:
        sys.exit(f"soak: {failure}\nThe logs are in {scratch}")
    print(f"\nPassed. The logs are in {scratch}")


main()
