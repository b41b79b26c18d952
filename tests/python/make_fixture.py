"""How tests/fixtures/format-1 was made: `make_fixture.py SNAPSERVE NEW_FOLDER`.

That folder is never made again.

It needs libfaketime, because the servers run a hundred years ahead, so that nothing which they
store expires under a test. The answers that it records come from copies of what was stored.
"""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import torch
from make_models import GRANITE, Recipe, build
from tiny_tokenizers import AGENT, byte_level

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
ADMIN, TENANT = "admin-key", "acme-key"
# Each expected token leads the next by this much, so that another CPU's rounding picks it too.
MARGIN = 0.3
# One more than fits in a ledger without pages.
BRANCHES = 257

TINY = GRANITE | {
    "hidden_size": 32,
    "layer_types": ["mamba", "attention"],
    "num_hidden_layers": 2,
    "mamba_n_heads": 2,
    "mamba_d_state": 8,
    "shared_intermediate_size": 32,
}
NUMBER = {"type": "number", "minimum": -1, "maximum": 0.5}
TOOLS = [{"type": "function", "function": {"name": "café", "parameters": {"z": NUMBER, "a": {}}}}]
# Long enough to fill a chunk, and costs no tokens: the template drops earlier reasoning.
REASONING = " ".join(str(number * 7919) for number in range(600))


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def wait_for(check: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Server:
    def __init__(self, process: subprocess.Popen[bytes], url: str) -> None:
        self.process = process
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def send(self, path: str, key: str = ADMIN, **body: object) -> httpx.Response:
        reply = self.http.post(path, json=body, headers={"authorization": f"Bearer {key}"})
        assert reply.is_success, reply.text
        return reply

    def post(self, path: str, key: str = ADMIN, **body: object) -> Json:
        reply: Json = self.send(path, key, **body).json()
        return reply

    def say(self, messages: list[Json], key: str = ADMIN, **body: object) -> list[Json]:
        """A turn whose stored settings are greedy only by their `top_k`."""
        sampling = {"temperature": 0.7, "top_k": 1, "max_tokens": 5, "ignore_eos": True}
        reply = self.post(CHAT, key, messages=messages, **sampling, **body)
        return [*messages, {"role": "assistant", "content": text_of(reply)}]


def text_of(reply: Json) -> str:
    return str(reply["choices"][0]["message"]["content"])


class Maker:
    def __init__(self, binary: Path, out: Path, scratch: Path) -> None:
        self.binary, self.out, self.scratch = binary, out, scratch
        self.model = out / "model.gguf"
        self.environment = {
            "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
            "FAKETIME": "+100y",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
            "HOME": str(scratch),
        }

    @contextmanager
    def serve(self, store: Path, *flags: object) -> Iterator[Server]:
        command = [self.binary, "serve", "--model-path", self.model, "--snapshot-dir", store]
        command += ["--port", "0", "--threads", "1", "--served-model-name", "tiny"]
        command += ["--admin-api-key", ADMIN, "--tenant-keys", self.out / "tenants.toml"]
        log = self.scratch / "log"
        with log.open("wb") as output:
            words = [str(word) for word in [*command, *flags]]
            process = subprocess.Popen(words, stderr=output, env=self.environment)
        try:
            wait_for(lambda: "listening on" in log.read_text() or process.poll() is not None)
            address = re.search(r"listening on (\S+)", log.read_text())
            assert address, log.read_text()
            yield Server(process, address[1])
        finally:
            process.terminate()
            assert process.wait() in (0, -signal.SIGKILL), log.read_text()

    def make_model(self) -> None:
        """The server's own converter turns a checkpoint into the GGUF file."""
        recipe = Recipe("granitemoehybrid", TINY, byte_level(template=AGENT))
        self.model, cache = self.scratch / "checkpoint", self.scratch / "cache"
        build("fixture", recipe).save_pretrained(self.model)
        recipe.tokenizer.save_pretrained(self.model)
        with self.serve(self.scratch / "unused", "--model-cache-dir", cache):
            self.model = self.out / "model.gguf"
            shutil.copyfile(next(cache.rglob("*.gguf")), self.model)

    def fill(self, store: Path, *flags: object) -> "Story":
        brief = ["--conversation-cold-retention", 1, "--tier-cleanup-interval", 1]
        with self.serve(store, *flags, *brief) as server:
            server.say([user("The first winter")], conversation_id="cold")
            server.say([user("Forget it")], conversation_id="gone")
            time.sleep(1.5)
            # In a bucket this leaves a tombstone and a notice, and begins a collection.
            server.post("/delete_conversation", conversation_id="gone")
            wait_for(lambda: not server.post("/list_snapshots", rid="cold")["snapshots"])
        with self.serve(store, *flags) as server:
            return Story(server)

    def keep(self, store: Path, name: str, story: "Story", *flags: object) -> None:
        spare = shutil.ignore_patterns("ballast", "lock", "index.sqlite-*")
        shutil.copytree(store, self.out / name, ignore=spare)
        copy = shutil.copytree(self.out / name, self.scratch / f"{name}-copy")
        with self.serve(copy, *flags) as server:
            story.record(Recorder(server, self.out / f"{name}.jsonl"), cached=True)

    def make_plain(self) -> None:
        store = self.scratch / "plain"
        story = self.fill(store)
        with self.serve(store) as server:
            exported = server.send("/export_snapshot", conversation_id="trip").content
        self.keep(store, "plain", story)

        (self.out / "trip.export").write_bytes(exported)
        with self.serve(self.scratch / "imported") as server:
            headers = {"authorization": f"Bearer {ADMIN}"}
            server.http.post("/import_snapshot", content=exported, headers=headers)
            # An import gives its states new ids, which are no part of the file.
            record_trip(Recorder(server, self.out / "export.jsonl", ignore="state_id"))

    def make_encrypted(self) -> None:
        """It ends as in a power cut: its last save is marked, and not in its index."""
        (self.out / "keys").write_text(f"{secrets.token_hex(32)}\n{secrets.token_hex(32)}\n")
        store, flags = self.scratch / "encrypted", ["--encryption-key-file", self.out / "keys"]
        story = self.fill(store, *flags)
        with self.serve(store, *flags) as server:
            server.post("/fork_snapshot", conversation_id="trip", to_conversation_id="last")
            server.process.kill()
        assert any((store / "pending").iterdir())
        self.keep(store, "encrypted", story, *flags)

    def make_bucket(self) -> None:
        flags = ["--snapshot-remote", "s3://fixture"]
        with seaweed(self.scratch / "seaweed") as s3:
            self.environment |= {"AWS_ENDPOINT_URL": str(s3.base_url), "AWS_SKIP_SIGNATURE": "true"}
            story = self.fill(self.scratch / "writer", *flags)
            for path in re.findall(r"<Key>(.*?)</Key>", s3.get("/fixture?list-type=2").text):
                file = self.out / "bucket" / path
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(s3.get(f"/fixture/{path}").raise_for_status().content)
            with self.serve(self.scratch / "reader", *flags) as server:
                story.record(Recorder(server, self.out / "bucket.jsonl"), cached=False)


@contextmanager
def seaweed(folder: Path) -> Iterator[httpx.Client]:
    """A bucket on loopback that asks for no signature, since its clients' clocks are wrong."""

    def is_free(port: int) -> bool:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            return False
        return True

    free = (port for port in range(21_100, 22_000) if is_free(port) and is_free(port + 10_000))
    ports = dict(zip(["master", "volume", "filer", "s3"], free, strict=False))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    command = [str(cache / "snapserve-dev/seaweedfs/bin/weed"), "server", "-filer", "-s3"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0"]
    command += [f"-{part}.port={port}" for part, port in ports.items()]
    command += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
    command += ["-volume.max=50", "-s3.config=identities.json"]
    folder.mkdir()
    anyone = {"name": "anonymous", "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "identities.json").write_text(json.dumps({"identities": [anyone]}))
    settings = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    process = subprocess.Popen(command, cwd=folder, env=settings, stderr=subprocess.DEVNULL)
    s3 = httpx.Client(base_url=f"http://127.0.0.1:{ports['s3']}", timeout=60, trust_env=False)

    def takes_a_write() -> bool:
        try:
            s3.put("/fixture")
            written = s3.put("/fixture/ready", content=b"bytes").is_success
            return written and s3.delete("/fixture/ready").is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(lambda: all(takes_a_write() for _ in range(3)))
        yield s3
    finally:
        process.kill()
        process.wait()


class Recorder:
    """Writes calls, each with the parts of its reply that a later build must give too."""

    def __init__(self, server: Server, path: Path, ignore: str = "") -> None:
        self.server, self.path = server, path
        self.ignored = {"tier", "source", "bytes", "top_logprobs", ignore}

    def lasting(self, value: object) -> object:
        if isinstance(value, dict):
            return {
                name: self.lasting(it) for name, it in value.items() if name not in self.ignored
            }
        return [self.lasting(item) for item in value] if isinstance(value, list) else value

    def write(self, path: str, key: str, body: Json, reply: Json) -> None:
        call = {"path": path, "key": key, "body": body, "reply": self.lasting(reply)}
        with self.path.open("a") as file:
            file.write(json.dumps(call) + "\n")

    def read(self, path: str, field: str, key: str = ADMIN, **body: object) -> None:
        self.write(path, key, body, {field: self.server.post(path, key, **body)[field]})

    def generate(
        self, path: str, body_with: Callable[[str], Json], key: str = ADMIN, cold: bool = False
    ) -> None:
        """Tries one question after another, until the reply's every token is a clear choice."""
        for number in range(1000):
            body = body_with(f"What is {number}?") | {"top_logprobs": 2}
            reply = self.server.post(path, key, **body)
            if path == CHAT:
                steps = reply["choices"][0]["logprobs"]["content"]
                kept = {"choices": reply["choices"]}
            elif path == "/v1/responses":
                steps = reply["output"][0]["content"][0]["logprobs"]
                kept = {"output": [{"content": [{"logprobs": steps}]}]}
            else:
                steps = reply["logprobs"]["content"]
                kept = {name: reply[name] for name in ("output_ids", "logprobs", "token_count")}
            tops = [step["top_logprobs"] for step in steps]
            if len(tops) == 4 and all(a["logprob"] - b["logprob"] > MARGIN for a, b in tops):
                reuse = reply["reuse"]
                assert reuse["miss_reason"] == ("evicted" if cold else None), reuse
                assert cold or reuse["reused_tokens"] > 0
                return self.write(path, key, body, kept | {"reuse": reuse})
        raise AssertionError("no clear reply")

    def chat(
        self, before: list[Json], key: str = ADMIN, cold: bool = False, **body: object
    ) -> None:
        greedy = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": True}
        fields = greedy | {"store": False} | body
        self.generate(CHAT, lambda text: fields | {"messages": [*before, user(text)]}, key, cold)

    def restore(self, key: str = ADMIN, **which: object) -> None:
        """With the snapshot's own sampling settings."""
        fields = which | {"create_new_request": True, "max_new_tokens": 4, "logprobs": True}
        self.generate("/restore_snapshot", lambda text: fields | {"messages": [user(text)]}, key)


def record_trip(to: Recorder) -> None:
    to.read("/list_snapshots", "snapshots", conversation_id="trip")
    to.read("/get_snapshot_info", "metadata", conversation_id="trip", branch_name="side")
    to.chat([], conversation_id="trip", history="append")
    to.restore(conversation_id="trip", turn_number=1)
    to.restore(conversation_id="trip", turn_number=2)
    to.restore(conversation_id="trip", branch_name="side")


class Story:
    """Stores one of everything, and later asks about it."""

    def __init__(self, server: Server) -> None:
        trip: Json = {"conversation_id": "trip", "tools": TOOLS}
        trip["chat_template_kwargs"] = {"unused": [True, None, 1e21]}
        system = {"role": "system", "content": "You are a helpful assistant."}
        history = server.say([system, user("The secret code is 4711.") | {"name": "ada"}], **trip)
        call = {"id": "c1", "type": "function", "function": {"name": "café", "arguments": "{}"}}
        history += [
            user("Call a function."),
            {"role": "assistant", "reasoning_content": REASONING, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "你好"},
            user("Thank you!"),
        ]
        history = server.say(history, **trip)
        server.post("/save_snapshot", conversation_id="trip", snapshot_id="kept", ttl_seconds=86400)
        server.post("/fork_snapshot", conversation_id="trip", to_conversation_id="fork")
        server.say([*history, user("And the weather?")], branch_name="side", **trip)
        # This moves the head, and lists nothing.
        onward: Json = {"create_new_request": True, "max_new_tokens": 3, "messages": [user("More")]}
        server.post("/restore_snapshot", conversation_id="trip", turn_number=2, **onward)

        server.say([user("One two three")], conversation_id="long")
        for number in range(1, BRANCHES):
            server.post("/fork_snapshot", conversation_id="long", to_branch_name=f"b{number:03}")
        self.salted = server.say(
            [user("A tenant's own")], TENANT, conversation_id="trip", cache_salt="s"
        )
        self.anonymous = server.say([user("Red green blue")])
        response: Json = {"temperature": 0, "max_output_tokens": 5, "ignore_eos": True}
        self.response = server.post("/v1/responses", input="Tell me a story", **response)["id"]

    def record(self, to: Recorder, cached: bool) -> None:
        """`cached` says that states can be found by their prompt, which a bucket's cannot."""
        for key in (ADMIN, TENANT):
            to.read("/list_conversations", "conversations", key)
            to.read("/verify_snapshots", "checked", key)
        to.read("/list_snapshots", "snapshots", conversation_id="fork")
        to.read("/list_snapshots", "snapshots", TENANT, conversation_id="trip")
        for branch in ("b001", f"b{BRANCHES - 1}"):
            to.read("/get_snapshot_info", "metadata", conversation_id="long", branch_name=branch)
        if cached:
            to.chat(self.anonymous)
            to.chat(self.salted, TENANT, cache_salt="s")
        to.chat([], cold=True, conversation_id="cold", history="append")
        follow: Json = {"previous_response_id": self.response, "store": False, "temperature": 0}
        follow |= {"max_output_tokens": 4, "ignore_eos": True}
        to.generate("/v1/responses", lambda text: follow | {"input": text})
        record_trip(to)
        to.restore(conversation_id="fork")
        to.restore(conversation_id="long", branch_name="b200")
        to.restore(TENANT, conversation_id="trip")


def main(binary: Path, out: Path) -> None:
    torch.set_grad_enabled(False)
    out.mkdir()
    (out / "tenants.toml").write_text(f'[tenants.acme]\nkey = "{TENANT}"\n')
    with TemporaryDirectory() as scratch:
        maker = Maker(binary, out, Path(scratch))
        maker.make_model()
        maker.make_plain()
        maker.make_encrypted()
        maker.make_bucket()


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
