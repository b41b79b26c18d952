"""The same actions on every server. Each checks the tokens that its server says it computed."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from .process import Json, Process, expect, opened

CONTEXT = 8192
SLOTS = 4

# Otherwise a request in one slot empties another that was just restored.
# Otherwise a request empties a slot that was just restored.
_KEEPING = ["--no-cache-idle-slots"]
_SLOTS = ["--parallel", str(SLOTS), "--cache-ram", "0"]
_SEPARATE = [*_KEEPING, *_SLOTS, "--no-kv-unified"]
LLAMA_SETTINGS = {
    "default": _KEEPING,
    "separate": _SEPARATE,
    "unfused": [*_SEPARATE, "-fa", "off"],
}
_IK = [*_SLOTS, "--log-disable"]
IK_SETTINGS = {"ik": _IK, "ik-repacked": [*_IK, "--run-time-repack"]}
PEER_SETTINGS = LLAMA_SETTINGS | IK_SETTINGS

Tokens = list[int]


@dataclass(frozen=True)
class Conversation:
    """On every server, the state holds all its tokens but the last, as after a reply."""

    name: str
    tokens: Tokens


class Ours(Process):
    def __init__(self, binary: Path, model: str, threads: int, folder: Path, cache: Path) -> None:
        command = [str(binary), "serve", "--model-path", model, "--threads", str(threads)]
        command += ["--snapshot-dir", str(folder), "--model-cache-dir", str(cache)]
        super().__init__("snapserve", [*command, "--context-length", str(CONTEXT)], folder)

    def request_for(self, name: str, prompt: Tokens, reply: int) -> Json:
        sampling = {"max_new_tokens": reply, "temperature": 0, "ignore_eos": True}
        return {"conversation_id": name, "input_ids": prompt, "sampling_params": sampling}

    def check(self, reply: Json, computed: int, generated: int) -> None:
        report = reply["meta_info"]
        counts = reply["reuse"]["computed_tokens"], report["completion_tokens"]
        expect("snapserve's count of computed and generated tokens", counts, (computed, generated))

    def complete(self, name: str, prompt: Tokens, computed: int, reply: int, slot: int) -> Tokens:
        answer = self.call("/generate", self.request_for(name, prompt, reply))
        self.check(answer, computed, reply)
        return list(answer["output_ids"])

    def speak(self, name: str, prompt: Tokens, computed: int, reply: int, slot: int) -> list[float]:
        times, last = self.stream("/generate", self.request_for(name, prompt, reply))
        self.check(last, computed, reply)
        return times

    def save(self, name: str, slot: int, copy: str | None = None) -> None:
        self.call("/save_snapshot", {"conversation_id": name, "branch_name": copy})

    def load(self, conversation: Conversation, slot: int) -> str:
        """Returns the tier that the state came from."""
        answer = self.call("/restore_snapshot", {"conversation_id": conversation.name})
        expect("snapserve's restored length", answer["token_count"], len(conversation.tokens))
        return str(answer["reuse"]["source"])

    def resume(self, conversation: Conversation, new: Tokens, tier: str) -> None:
        """Restores, evaluates the new tokens and gives one more, in one call."""
        body = {"conversation_id": conversation.name, "create_new_request": True}
        answer = self.call(
            "/restore_snapshot", body | {"continuation_ids": new, "max_new_tokens": 1}
        )
        found = answer["reuse"]["source"], answer["reuse"]["computed_tokens"]
        expect("snapserve's tier and computed tokens", found, (tier, len(new) + 1))

    def fork(self, source: str, name: str) -> None:
        self.call("/fork_snapshot", {"conversation_id": source, "to_conversation_id": name})

    def vacate(self) -> None:
        """Takes the only slot for something else."""
        self.call(
            "/generate",
            {
                "input_ids": [9],
                "store": False,
                "reuse": "off",
                "sampling_params": {"max_new_tokens": 1},
            },
        )


class Peer(Process):
    """llama-server, or that of ik_llama.cpp, which does not return tokens."""

    def __init__(
        self, binary: Path, model: Path, threads: int, folder: Path, setting: str, context: int
    ) -> None:
        command = [str(binary), "--model", str(model), "--threads", str(threads)]
        command += ["--slot-save-path", str(folder), "--ctx-size", str(SLOTS * context)]
        super().__init__(setting, command + PEER_SETTINGS[setting], folder)

    def request_for(self, prompt: Tokens, reply: int, slot: int) -> Json:
        sampling = {"n_predict": reply, "temperature": 0, "ignore_eos": True}
        # ik_llama.cpp fails on a reply that ends within a character, so it gets only plain tokens.
        bias = {"logit_bias": [[token, 100] for token in range(260, 324)]}
        request = {"prompt": prompt, "id_slot": slot, "return_tokens": True} | sampling
        return request | bias if self.name in IK_SETTINGS else request

    def check(self, reply: Json, computed: int, generated: int) -> None:
        counts = reply["timings"]["prompt_n"], reply["timings"]["predicted_n"]
        what = f"the peer's ({self.name}) count of computed and generated tokens"
        expect(what, counts, (computed, generated))

    def complete(self, name: str, prompt: Tokens, computed: int, reply: int, slot: int) -> Tokens:
        answer = self.call("/completion", self.request_for(prompt, reply, slot))
        self.check(answer, computed, reply)
        # The last token is in no state, so any can stand for a reply of one.
        return list(answer.get("tokens", prompt[:1]))

    def speak(self, name: str, prompt: Tokens, computed: int, reply: int, slot: int) -> list[float]:
        times, last = self.stream("/completion", self.request_for(prompt, reply, slot))
        self.check(last, computed, reply)
        return times

    def save(self, name: str, slot: int) -> None:
        """It does not sync its file, so that is done for it."""
        self.call(f"/slots/{slot}?action=save", {"filename": name})
        with opened(self.folder / name) as descriptor:
            os.fsync(descriptor)

    def load(self, conversation: Conversation, slot: int) -> str:
        answer = self.call(f"/slots/{slot}?action=restore", {"filename": conversation.name})
        expect("the peer's restored length", answer["n_restored"], len(conversation.tokens) - 1)
        return "disk"

    def resume(self, conversation: Conversation, new: Tokens, tier: str) -> None:
        if tier != "resident":
            self.load(conversation, 0)
        self.complete(conversation.name, conversation.tokens + new, len(new) + 1, 1, 0)

    def fork(self, source: str, name: str) -> None:
        shutil.copyfile(self.folder / source, self.folder / name)
        with opened(self.folder / name) as descriptor:
            os.fsync(descriptor)

    def vacate(self) -> None:
        """By default its slots share one cache, where what others hold would slow it down."""
        for slot in range(SLOTS):
            self.call(f"/slots/{slot}?action=erase", {})


Server = Ours | Peer
