"""One conversation at a time: prefill, a resumed turn from each tier, and a save."""

import shutil
import time
from functools import partial
from pathlib import Path

from .lab import SETTLING_SECONDS, Lab, Samples, interleave, rest, timed
from .servers import CONTEXT, Conversation, Ours, Server

NEW_TOKENS = 32
ONE_SLOT = ("--max-running-requests", "1")


class Arena:
    """Servers with the same model, which all hold the same saved conversations."""

    def __init__(self, lab: Lab, model: Path, settings: list[str], context: int = CONTEXT) -> None:
        self.lab, self.model = lab, model
        # It is measured against the peers in these settings, or else against the baseline.
        self.builds = [lab.ours(model)] if settings else lab.builds(model)
        self.ours = self.builds[0]
        for build in self.builds:
            build.start(*ONE_SLOT)
        self.peers = [lab.peer(model, setting, context) for setting in settings]
        self.servers: list[Server] = [*self.builds, *self.peers]
        # A server's first pass touches its weights and buffers.
        for server in self.servers:
            server.complete("warm-up", lab.tokens(64), 64, 1, 0)

    def prefill(self, name: str, length: int) -> tuple[Conversation, Samples]:
        """Makes and saves a conversation, timing its prompt."""
        prompt = self.lab.tokens(length - 1)
        samples, replies = {}, []
        for server in self.lab.random.sample(self.servers, len(self.servers)):
            server.vacate()
            began = time.perf_counter()
            reply = server.complete(name, prompt, len(prompt), 1, 0)
            samples[server.name] = [time.perf_counter() - began]
            server.save(name, 0)
            # The last token is in no state, so snapserve's serves for all.
            replies += reply if server is self.ours else []
        return Conversation(name, prompt + replies), samples

    def without_ram_tier(self) -> Ours:
        """A second snapserve on a copy of the store, which reads every restore from its files."""
        self.ours.stop()
        twin = self.lab.ours(self.model, "without-ram")
        shutil.copytree(self.ours.folder, twin.folder, dirs_exist_ok=True)
        twin.start(*ONE_SLOT, "--no-enable-memory-tiers")
        self.ours.start(*ONE_SLOT)
        return twin

    def stage(self, server: Server, conversation: Conversation, tier: str) -> None:
        server.vacate()
        if tier == "resident":
            server.load(conversation, 0)
        rest()

    def warm(self, conversation: Conversation) -> None:
        """Waits until snapserve's RAM tier has taken the conversation in."""
        for _ in range(50):
            self.ours.vacate()
            if self.ours.load(conversation, 0) == "ram":
                return
            rest()

    def saves(self, start: Conversation, rounds: int) -> Samples:
        """A save follows its turn at once. Bytes are all that the process wrote for both."""
        servers = self.servers
        name = f"{start.name}-saved"
        tokens = {server.name: self.lab.branch(server, start, name).tokens for server in servers}
        written: Samples = {f"{server.name}/bytes": [] for server in servers}

        def trial(server: Server) -> float:
            before = server.counter("io", "write_bytes")
            prompt = tokens[server.name] + self.lab.tokens(NEW_TOKENS)
            tokens[server.name] = prompt + server.complete(name, prompt, NEW_TOKENS + 1, 1, 0)
            seconds = timed(server.save, name, 0)
            rest(SETTLING_SECONDS)
            written[f"{server.name}/bytes"].append(server.counter("io", "write_bytes") - before)
            return seconds

        for server in servers:
            server.vacate()
            server.load(start, 0)
        times = interleave({server.name: partial(trial, server) for server in servers}, rounds)
        return times | {label: counts[1:] for label, counts in written.items()}
