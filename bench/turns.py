"""One conversation at a time: prefill, a resumed turn from each tier, a save, a restore alone."""

import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np

from .lab import Lab, Samples, Trial, interleave, rest, timed
from .process import expect
from .servers import Conversation, Ours, Peer, Server

NEW_TOKENS = 32
ONE_SLOT = ("--max-running-requests", "1")


class Arena:
    """Servers with the same model, which all hold the same saved conversations."""

    def __init__(self, lab: Lab, model: Path, settings: list[str]) -> None:
        self.lab, self.model = lab, model
        # It is measured against llama-server in these settings, or else against the baseline.
        self.builds = [lab.ours(model)] if settings else lab.builds(model)
        self.ours = self.builds[0]
        for build in self.builds:
            build.start(*ONE_SLOT)
        self.peers = [lab.peer(model, setting) for setting in settings]
        self.servers: list[Server] = [*self.builds, *self.peers]
        # A server's first pass touches its weights and buffers.
        for server in self.servers:
            server.complete("warm-up", lab.tokens(64), 64, 1, 0)

    def prefill(
        self, name: str, length: int, after: Conversation | None
    ) -> tuple[Conversation, Samples]:
        """Makes and saves a conversation, timing the tokens that it adds to `after`."""
        known = after.tokens[:-1] if after else []
        prompt = known + self.lab.tokens(length - 1 - len(known))
        samples, replies = {}, []
        for server in self.lab.random.sample(self.servers, len(self.servers)):
            server.vacate()
            if after:
                server.load(after, 0)
            began = time.perf_counter()
            reply = server.complete(name, prompt, len(prompt) - len(known), 1, 0)
            samples[server.name] = [time.perf_counter() - began]
            server.save(name, 0)
            # The last token is in no state, so snapserve's serves for all.
            replies += reply if server is self.ours else []
        return Conversation(name, prompt + replies), samples

    def grow(self, lengths: list[int]) -> list[Conversation]:
        """Each conversation extends the one before, so the longest prompt is computed only once."""
        conversations: list[Conversation] = []
        for length in lengths:
            after = conversations[-1] if conversations else None
            conversations.append(self.prefill(f"tokens-{length}", length, after)[0])
        return conversations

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
        elif tier == "cold":
            server.drop_page_cache()
        rest()

    def warm(self, conversation: Conversation) -> None:
        """Waits until snapserve's RAM tier has taken the conversation in."""
        for _ in range(50):
            self.ours.vacate()
            if self.ours.load(conversation, 0) == "ram":
                return
            rest()

    def turns(self, conversation: Conversation, twin: Ours, rounds: int) -> Samples:
        def trial(server: Server, tier: str) -> float:
            self.stage(server, conversation, tier)
            source = "disk" if tier == "cold" else tier
            return timed(server.resume, conversation, self.lab.tokens(NEW_TOKENS), source)

        def measure(places: list[tuple[Server, str]], rounds: int) -> Samples:
            trials: dict[str, Trial] = {
                f"{server.name}/{tier}": partial(trial, server, tier) for server, tier in places
            }
            return interleave(trials, rounds)

        self.warm(conversation)
        # Our tiers differ by little, so they take more rounds.
        ours = [(self.ours, "resident"), (self.ours, "ram"), (twin, "disk"), (twin, "cold")]
        samples = measure([*ours], rounds)
        return samples | (measure([(peer, "disk") for peer in self.peers], 3) if self.peers else {})

    def restores(self, conversation: Conversation, rounds: int) -> Samples:
        info = self.ours.call("/get_snapshot_info", {"conversation_id": conversation.name})
        size = min(info["size_bytes"], (self.peers[0].folder / conversation.name).stat().st_size)
        source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)

        def trial(server: Server, tier: str) -> float:
            self.stage(server, conversation, tier)
            return timed(lambda: expect("the tier", server.load(conversation, 0), tier))

        self.warm(conversation)
        trials: dict[str, Trial] = {
            "snapserve": partial(trial, self.ours, "ram"),
            "default": partial(trial, self.peers[0], "disk"),
            "memcpy": partial(timed, np.copyto, target, source),
        }
        return interleave(trials, rounds) | {"bytes": [size]}

    def saves(self, start: Conversation, rounds: int) -> Samples:
        """A save follows its turn at once. Bytes are all that the process wrote for both."""
        servers = self.servers[:2]
        name = f"{start.name}-saved"
        tokens = {server.name: self.lab.branch(server, start, name).tokens for server in servers}
        written: Samples = {f"{server.name}/bytes": [] for server in servers}

        def trial(server: Server) -> float:
            before = server.counter("io", "write_bytes")
            prompt = tokens[server.name] + self.lab.tokens(NEW_TOKENS)
            tokens[server.name] = prompt + server.complete(name, prompt, NEW_TOKENS + 1, 1, 0)
            seconds = timed(server.save, name, 0)
            rest()
            written[f"{server.name}/bytes"].append(server.counter("io", "write_bytes") - before)
            return seconds

        for server in servers:
            server.vacate()
            server.load(start, 0)
        times = interleave({server.name: partial(trial, server) for server in servers}, rounds)
        return times | {label: counts[1:] for label, counts in written.items()}


def regenerate(lab: Lab, length: int) -> Samples:
    """A chat is answered and saved, its server restarts, and the same chat is sent again."""
    ours, peer = lab.ours(lab.hybrid), lab.peer(lab.hybrid, "default")
    ours.start()
    tokens = ours.call("/tokenize", {"prompt": lab.prose(length)})["tokens"][: length - 31]
    text = ours.call("/detokenize", {"tokens": tokens})["text"]
    chat = {"messages": [{"role": "user", "content": text}], "temperature": 0, "ignore_eos": True}
    chat |= {"conversation_id": "chat", "id_slot": 0}
    computed: Samples = {}

    def trial(server: Server) -> float:
        server.start()
        began = time.perf_counter()
        if isinstance(server, Peer):
            server.call("/slots/0?action=restore", {"filename": "chat"})
        usage = server.call("/v1/chat/completions", chat | {"max_tokens": 1})["usage"]
        seconds = time.perf_counter() - began
        expect("the length of the prompt", usage["prompt_tokens"], computed["tokens"][0])
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        computed[f"{server.name}/tokens"] = [usage["prompt_tokens"] - cached]
        return seconds

    for server in ours, peer:
        usage = server.call("/v1/chat/completions", chat | {"max_tokens": 16})["usage"]
        expect("the length of the reply", usage["completion_tokens"], 16)
        computed["tokens"] = [usage["prompt_tokens"]]
        server.save("chat", 0)
    # One sample each: a second would find the state that the first one left.
    trials: dict[str, Trial] = {"snapserve": partial(trial, ours), "default": partial(trial, peer)}
    return interleave(trials, rounds=1, warm_up=0) | computed
