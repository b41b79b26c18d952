"""The checks of scripts/check-gpu: `check_gpu.py PROGRAM MODEL...`. It needs only Python itself."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

Json = dict[str, Any]

CONTEXT = 4096
# Longer than the ring of any of the models' windows.
PROMPT = [40 + at * at % 83 for at in range(1400)]
MORE = PROMPT[:6]
GREEDY = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
TURN = {"conversation_id": "c", "turn_number": 1}
# How far a GPU's log-probability may be from the CPU's.
ROUNDING = 0.1
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def expect(holds: object, complaint: str) -> None:
    if not holds:
        sys.exit(f"snapserve: {complaint}")


class Server:
    def __init__(self, command: list[str], log: Path) -> None:
        self.log = log
        environment = os.environ | {"RUST_LOG": "info,engine=trace"}
        with log.open("wb") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        while not (address := re.search(r"listening on (http://[\d.:]+)", self.logged())):
            expect(self.process.poll() is None, f"the server did not start:\n{self.logged()}")
            time.sleep(0.02)
        self.url = address[1]

    def logged(self) -> str:
        return self.log.read_text(errors="replace")

    def device(self) -> str:
        """It must be a GPU."""
        device = str(self.call("server_info")["worker_device"])
        cause = re.findall(r"the model runs on the CPU.*", self.logged())
        expect(device != "the CPU", f"no GPU is used: {cause}")
        return device

    def caches_on_gpu(self) -> int:
        """How many it has made since it started."""
        return len(re.findall(r"(CUDA|Vulkan)\d+ (KV|RS) buffer size", self.logged()))

    def call(self, route: str, body: Json | None = None) -> Json:
        data = None if body is None else json.dumps(body).encode()
        try:
            with DIRECT.open(f"{self.url}/{route}", data) as response:
                reply: Json = json.loads(response.read() or b"{}")
                return reply
        except urllib.error.HTTPError as refusal:
            sys.exit(f"snapserve: /{route}: {refusal.read().decode()}")

    def generate(self, tokens: list[int], **fields: object) -> list[Any]:
        body = {"input_ids": tokens, "sampling_params": GREEDY, "return_logprob": True, **fields}
        return list(self.call("generate", body)["meta_info"]["output_token_logprobs"])

    def continue_saved(self, saved: list[int]) -> list[Any]:
        body = {"continuation_ids": MORE, "sampling_params": GREEDY, "return_logprob": True}
        reply = self.call("restore_snapshot", TURN | body | {"create_new_request": True})
        expect(reply["reuse"]["reused_tokens"] == len(saved) - 1, f"it computed again: {reply}")
        return list(reply["output_token_logprobs"])


class Check:
    def __init__(self, program: str, model: Path, folder: Path) -> None:
        self.program = program
        self.model = model
        self.folder = folder
        self.seconds: dict[str, float] = {}

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[step] = time.monotonic() - began

    @contextmanager
    def serving(self, *flags: str) -> Iterator[Server]:
        """Ends with `kill -9`."""
        command = [self.program, "serve", "--model-path", str(self.model), "--port", "0"]
        command += ["--context-length", str(CONTEXT), "--enable-memory-saver"]
        command += ["--snapshot-dir", str(self.folder / "store")]
        command += ["--model-cache-dir", str(self.folder / "cache"), *flags]
        server = Server(command, self.folder / "log")
        try:
            yield server
        finally:
            server.process.kill()
            server.process.wait()

    def run(self) -> str:
        """Gives the device."""
        with self.serving() as server:
            device = server.device()
            rings = re.findall(r" SWA KV cache, size = (\d+) cells", server.logged())
            expect(not rings or int(rings[-1]) < len(PROMPT), f"the window has {rings} cells")
            with self.timing("prompt"):
                server.generate(PROMPT, conversation_id="c", rid="r")
            with self.timing("save"):
                server.call("save_snapshot", TURN | {"rid": "r"})
            saved = server.call("get_snapshot_info", TURN)["metadata"]["fill_ids"]
            live = server.generate(saved + MORE, conversation_id="c")
            expect(len(live) == GREEDY["max_new_tokens"], f"the reply is {live}")

        with self.serving() as server:
            with self.timing("restore after a kill"):
                restored = server.continue_saved(saved)
            expect(restored == live, f"after a kill it gives {restored}, not {live}")
            caches = server.caches_on_gpu()
            with self.timing("release"):
                server.call("release_memory_occupation", {})
            with self.timing("resume"):
                server.call("resume_memory_occupation", {})
            expect(server.caches_on_gpu() > caches, "the resume made no cache on a GPU")
            resumed = server.continue_saved(saved)
            expect(resumed == live, f"after a release it gives {resumed}, not {live}")
            probe = [self.program, "probe", "--url", server.url]
            subprocess.run(probe, check=True, stdout=subprocess.DEVNULL)

        with self.serving("--gpu-layers", "0") as server:
            info = server.call("server_info")
            expect(info["batch_variance_cause"] != "a GPU", "the GPU has turned our kernels off")
            mapped = Path(f"/proc/{info['worker_pid']}/maps").read_text()
            expect("/gpu/libggml" not in mapped, "a worker on the CPU has loaded a GPU library")
            moved = server.continue_saved(saved)
            gap = abs(moved[0][0] - live[0][0])
            expect(gap < ROUNDING, f"on the CPU the state gives {moved}, not {live}")
        return device


def check_fitting(program: str, model: Path, folder: Path) -> None:
    """The trained context in so many slots is more than Mesa's device can address."""
    command = [program, "serve", "--model-path", str(model), "--port", "0"]
    command += ["--max-running-requests", "64", "--no-enable-snapshot-persistence"]
    server = Server([*command, "--model-cache-dir", str(folder)], folder / "log")
    try:
        server.device()
        server.generate(MORE)
    finally:
        server.process.kill()


def main(program: str, *models: str) -> None:
    for model in map(Path, models):
        with TemporaryDirectory() as folder:
            check = Check(program, model, Path(folder))
            device = check.run()
        times = ", ".join(f"{step} {1000 * it:.0f} ms" for step, it in check.seconds.items())
        print(f"{model.stem} passed on {device}: {times}", flush=True)
    with TemporaryDirectory() as folder:
        check_fitting(program, Path(models[0]), Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
