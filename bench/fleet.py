"""What encryption and a bucket cost. The bucket is a SeaweedFS on loopback, on the same cores."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock
from urllib.request import Request, urlopen

from .lab import DEV_CACHE, Lab, Samples, Trial, interleave, timed
from .process import Failure, expect
from .servers import Conversation, Ours
from .turns import NEW_TOKENS, ONE_SLOT

STORES = ["disk", "disk, encrypted", "bucket", "bucket, encrypted"]
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "bench-key-id", "AWS_SECRET_ACCESS_KEY": "bench-secret-key"}


def free_ports() -> Iterator[int]:
    """SeaweedFS also takes the port 10,000 above each of its own."""
    for port in range(12_000, 20_000):
        with suppress(OSError):
            for wanted in port, port + 10_000:
                socket.create_server(("127.0.0.1", wanted)).close()
            yield port


def start_bucket(lab: Lab) -> str:
    """Returns the endpoint of a store with one bucket, named bench."""
    weed, folder = DEV_CACHE / "seaweedfs/bin/weed", lab.scratch / "seaweed"
    if not weed.exists():
        raise Failure(f"{weed} is missing; scripts/setup-tests installs it")
    folder.mkdir(parents=True)
    ports = dict(zip(["master", "volume", "filer", "s3"], free_ports(), strict=False))
    command = [str(weed), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-filer", "-s3", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0"]
    command += [f"-{part}.port={port}" for part, port in ports.items()]
    environment = CREDENTIALS | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    quiet = subprocess.DEVNULL
    child = subprocess.Popen(command, cwd=folder, env=environment, stdout=quiet, stderr=quiet)
    lab.running.callback(child.wait)
    lab.running.callback(child.kill)

    bucket = f"http://127.0.0.1:{ports['filer']}/buckets/bench/"
    for _ in range(300):
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", ports["s3"])).close()
            # Its first few writes can stall for longer than a server waits.
            for _ in range(3):
                urlopen(Request(f"{bucket}ready", bytes(4096), method="PUT"), timeout=30).close()
            return f"http://127.0.0.1:{ports['s3']}"
        time.sleep(0.2)
    raise Failure("SeaweedFS did not start")


def bucket_environment(endpoint: str) -> dict[str, str]:
    """None of the caller's own cloud settings may reach a server."""
    own = {name: it for name, it in os.environ.items() if not name.startswith("AWS_")}
    return own | CREDENTIALS | {"AWS_ENDPOINT_URL": endpoint}


class Store:
    """A server without a RAM tier, and one saved conversation."""

    def __init__(self, lab: Lab, index: int, key_file: Path, prompt: list[int]) -> None:
        self.lab, self.remote = lab, "bucket" in STORES[index]
        self.flags = [*ONE_SLOT, "--no-enable-memory-tiers"]
        if self.remote:
            self.flags += ["--snapshot-remote", f"s3://bench/{index}"]
        if "encrypted" in STORES[index]:
            self.flags += ["--encryption-key-file", str(key_file)]
        self.server: Ours = lab.ours(lab.smollm2, f"store-{index}")
        self.server.start(*self.flags)
        self.chat = Conversation("chat", prompt + self.extend(prompt, len(prompt)))

    def extend(self, prompt: list[int], new: int) -> list[int]:
        reply = self.server.complete("chat", prompt, new, 1, 0)
        self.server.save("chat", 0)
        return reply

    def restore(self) -> float:
        """Each time in a new process, which has an empty folder if there is a bucket."""
        self.server.stop()
        if self.remote:
            shutil.rmtree(self.server.folder)
        self.server.start(*self.flags)
        tier = "remote" if self.remote else "disk"
        return timed(lambda: expect("the tier", self.server.load(self.chat, 0), tier))

    def turn(self) -> float:
        prompt = self.chat.tokens + self.lab.tokens(NEW_TOKENS)
        began = time.perf_counter()
        self.chat = Conversation("chat", prompt + self.extend(prompt, NEW_TOKENS + 1))
        return time.perf_counter() - began


def costs(lab: Lab, length: int, rounds: int) -> Samples:
    environment = bucket_environment(start_bucket(lab))
    key_file, prompt = lab.scratch / "store.key", lab.tokens(length - 1)
    key_file.write_text(secrets.token_hex(32))
    with mock.patch.dict(os.environ, environment, clear=True):
        stores = {name: Store(lab, index, key_file, prompt) for index, name in enumerate(STORES)}
        samples: Samples = {}
        for action in Store.restore, Store.turn:
            trials: dict[str, Trial] = {
                f"{name}/{action.__name__}": partial(action, store)
                for name, store in stores.items()
            }
            samples |= interleave(trials, rounds)
        return samples
