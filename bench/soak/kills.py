"""The history check: kills servers at random moments under clients that remember every answer."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from random import Random
from threading import Event
from urllib.parse import urlsplit

from ..fleet import bucket_environment, start_bucket
from ..lab import Lab
from ..page import table
from ..process import Failure
from .caller import Caller, Replica
from .explorer import Explorer
from .history import Violation
from .keyed import KeyedCaller
from .proxy import Proxy
from .witness import Witness

SETUPS = ["disk", "bucket"]
# For each tenant. With a bucket, clients with keys mostly wait for leases, so it takes more.
PLAIN_CLIENTS, KEYED_CLIENTS, PAUSE_SECONDS = 2, {"disk": 2, "bucket": 4}, 0.01
# The mean time between kills. With a bucket, one in a hundred outlasts the timeouts and polls.
KILL_SECONDS, LONG_SECONDS = 0.12, 6
# A replica must live for 10 s to outwait the lease on a key, so each in turn is spared for so long.
SPARED_SECONDS = 25
# This share of the starts is killed too, within so long, since a start repairs the store.
KILLED_STARTS, START_SECONDS = 0.1, 0.05
# How long replicas get to send what they hold, once the faults are over.
SETTLE_SECONDS = 30
FLAGS = ["--context-length", "2048", "--max-running-requests", "2"]
RETENTION, EXPLORERS = 1000, 2
FLAGS += ["--snapshot-retention-count", str(RETENTION)]
# Without a bucket, each start draws one of these budgets. The clients' saves alone overfill the
# least, so that turns are refused too.
BUDGETS_GB, AMPLE_GB = ["0.002", "0.004", "0.004", "0.006"], "20"
TENANTS = {"red": "key-of-red", "blue": "key-of-blue"}


class Fleet:
    """One server on a small disk, or two replicas that each reach a bucket through a proxy."""

    def __init__(self, lab: Lab, setup: str, random: Random) -> None:
        names = ["disk"] if setup == "disk" else ["replica-a", "replica-b"]
        self.replicas = [Replica(lab.ours(lab.tiny_hybrid(), name)) for name in names]
        self.proxies: list[Proxy] = []
        self.flags, self.random = FLAGS, random
        if setup == "bucket":
            self.share(lab)
        for replica in self.replicas:
            replica.server.start(*self.flags)
            replica.up.set()

    def share(self, lab: Lab) -> None:
        key, tenants = lab.scratch / "store.key", lab.scratch / "tenants.toml"
        key.write_text(secrets.token_hex(32))
        tenants.write_text(
            "".join(f'tenants.{name}.key = "{it}"\n' for name, it in TENANTS.items())
        )
        self.flags = [*FLAGS, "--snapshot-remote", "s3://bench/history"]
        self.flags += ["--encryption-key-file", str(key), "--tenant-keys", str(tenants)]
        port = urlsplit(start_bucket(lab)).port
        assert port
        for replica in self.replicas:
            replica.proxy = Proxy(port, Random(self.random.random()))
            replica.server.environment = bucket_environment(replica.proxy.url)
            self.proxies.append(replica.proxy)

    def kill(self, replica: Replica, budget: str) -> None:
        server, flags = replica.server, [*self.flags, "--max-disk-gb", budget]
        assert server.child
        if server.child.poll() is not None:
            raise Failure(f"the server exited by itself, with status {server.child.returncode}")
        replica.up.clear()
        try:
            server.child.kill()
            if self.random.random() < KILLED_STARTS:
                starting = server.launch(*flags)
                time.sleep(self.random.uniform(0, START_SECONDS))
                starting.kill()
            server.start(*flags)
        finally:
            replica.up.set()


def strike(fleet: Fleet, clients: Sequence[Witness | Explorer], kills: int) -> None:
    over, random, began = Event(), fleet.random, time.monotonic()

    def keep_acting(client: Witness | Explorer) -> None:
        try:
            while not over.wait(PAUSE_SECONDS):
                client.act()
        finally:
            over.set()

    with ThreadPoolExecutor(len(clients) + len(fleet.proxies)) as pool:
        jobs = [pool.submit(keep_acting, client) for client in clients]
        jobs += [pool.submit(proxy.disturb, over) for proxy in fleet.proxies]
        try:
            for _ in range(kills):
                long = fleet.proxies and random.random() < 0.01
                if over.wait(LONG_SECONDS if long else random.expovariate(1 / KILL_SECONDS)):
                    break
                budget = AMPLE_GB if fleet.proxies else random.choice(BUDGETS_GB)
                stretch = int((time.monotonic() - began) / SPARED_SECONDS)
                fleet.kill(fleet.replicas[stretch % len(fleet.replicas)], budget)
        finally:
            over.set()
    for job in jobs:
        job.result()


def settle(client: Witness) -> None:
    """Runs the last checks, and repeats those that wait for a replica to send what it holds."""
    caller = client.caller
    caller.unsent.clear()
    waiting, deadline = client.last_checks(), None
    while waiting and time.monotonic() < (deadline or float("inf")):
        checks, waiting = waiting, []
        for check in checks:
            caller.replica = caller.random.choice(caller.replicas)
            if caller.attempt(*check) is None:
                waiting.append(check)
        deadline = deadline or time.monotonic() + SETTLE_SECONDS
        time.sleep(1 if waiting else 0)
    for subject, _ in waiting:
        refused = Violation("refusals after the faults were over", "gave up")
        caller.report(subject, caller.unsent.get(subject, refused))


def check(lab: Lab, setup: str, kills: int, seed: int) -> int:
    """Prints the counts, and returns the number of violations."""
    random, began = Random(seed), time.monotonic()
    fleet = Fleet(lab, setup, random)
    keys = list(TENANTS.values()) if fleet.proxies else [None]
    clients = []
    # Clients of different tenants use the same names for conversations and idempotency keys.
    for n, key in product(range(PLAIN_CLIENTS + KEYED_CLIENTS[setup]), keys):
        name, given = f"client{n}", (key, fleet.replicas, Random(random.random()))
        caller = Caller(*given) if n < PLAIN_CLIENTS else KeyedCaller(name, *given)
        clients.append(Witness(name, caller))
    # A bucket's replicas encrypt their files, so no marker could be found there.
    folder = None if fleet.proxies else fleet.replicas[0].server.folder
    callers = [Caller(keys[0], fleet.replicas, Random(random.random())) for _ in range(EXPLORERS)]
    explorers = [Explorer(f"tree{n}", it, RETENTION, folder) for n, it in enumerate(callers)]
    strike(fleet, [*clients, *explorers], kills)
    for replica in fleet.replicas:
        fleet.kill(replica, AMPLE_GB)
    with ThreadPoolExecutor(len(clients)) as pool:
        list(pool.map(settle, clients))
        list(pool.map(Explorer.finish, explorers))

    tallies = [it.tally for it in clients] + [it.tally for it in callers]
    tally = sum(tallies + [it.tally for it in fleet.proxies], Counter[str]())
    violations = [violation for it in clients for violation in it.caller.violations]
    kinds = Counter(f"- {violation.kind}" for violation in violations)
    rows = [
        ("kills", kills),
        *sorted(tally.items()),
        ("violations", len(violations)),
        *kinds.items(),
    ]
    title = f"{setup.capitalize()}, seed {seed}, {time.monotonic() - began:.0f} s"
    print(table([title, "Count"], ([name, f"{count:,}"] for name, count in rows)), "\n", flush=True)
    (lab.scratch / f"{setup}-violations.log").write_text("".join(f"{it}\n" for it in violations))

    needed = ["answered turns", "answered responses", "answered saves", "restores", "unanswered"]
    needed += [
        "keyed calls that needed a retry",
        "keyed replies given again",
        "calls left in doubt",
    ]
    needed.append("refused with 503" if fleet.proxies else "refused with 507")
    if not violations and (unseen := [event for event in needed if not tally[event]]):
        raise Failure(f"the run was too short to see any of: {', '.join(unseen)}")
    return len(violations)
