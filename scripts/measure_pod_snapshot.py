#!/usr/bin/env python3
"""Measures a pod image, and the time to a first token from a restore and from a cold start.
Needs what scripts/pod-snapshot needs. Prints JSON."""

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
BUILT = str(SCRIPTS.parent / "target/release/snapserve")
SNAPSERVE = os.environ.get("SNAPSERVE") or shutil.which("snapserve") or BUILT
DEADLINE_SECONDS = 300
SHAPE = [
    *("--model-path", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    *("--max-running-requests", "4", "--context-length", "8192", "--port", "0"),
]


def first_token(log: Path) -> None:
    url = re.findall(r"listening on (\S+)", log.read_text())[0]
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"{url}/v1/chat/completions", json.dumps(body).encode(), DEADLINE_SECONDS).read()


@contextmanager
def server(log: Path, flags: list[str], until: str, **variables: str) -> Iterator[int]:
    """The process id of a server that has logged `until`."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [SNAPSERVE, "serve", *flags],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        signal.alarm(DEADLINE_SECONDS)
        while until not in log.read_text():
            if process.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.005)
        yield process.pid
    finally:
        signal.alarm(0)
        process.kill()
        process.wait()


def pod_snapshot(*arguments: str | Path, **variables: str) -> None:
    command = [SCRIPTS / "pod-snapshot", *arguments]
    subprocess.run(command, env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)


def time_cold_start(folder: Path, flags: list[str]) -> float:
    folder.mkdir()
    start = time.monotonic()
    with server(folder / "log", ["--snapshot-dir", str(folder / "store"), *flags], "listening on"):
        first_token(folder / "log")
        return time.monotonic() - start


def time_restore(pod: Path, clone: Path) -> float:
    start = time.monotonic()
    store = str(clone / "store")
    pod_snapshot("restore", pod, clone, SNAPSERVE_PORT="0", SNAPSERVE_SNAPSHOT_DIR=store)
    try:
        first_token(clone / "log")
        return time.monotonic() - start
    finally:
        with suppress(ProcessLookupError):
            os.kill(int((clone / "pid").read_text()), signal.SIGKILL)


def image_mib(pod: Path) -> float:
    return round(sum(file.stat().st_size for file in (pod / "image").iterdir()) / 2**20, 1)


def summary(seconds: list[float]) -> dict[str, int]:
    figures = {"median": statistics.median(seconds), "min": min(seconds), "max": max(seconds)}
    return {name: round(figure * 1000) for name, figure in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9, help="of each kind of start, in turn")
    parser.add_argument("flags", nargs="*", help="more flags for `snapserve serve`, after --")
    arguments = parser.parse_args()
    flags = SHAPE + arguments.flags
    # As exceptions, these stop the server that is running on their way out.
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("a server took too long"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        # First, so that no timed start downloads or converts the model.
        pod_snapshot("capture", work / "pod", *flags)
        cold, restored = [], []
        for run in range(max(arguments.runs, 1)):
            cold.append(time_cold_start(work / f"cold-{run}", flags))
            restored.append(time_restore(work / "pod", work / f"clone-{run}"))
        figures = {
            "image_mib": image_mib(work / "pod"),
            "first_token_from_restore_ms": summary(restored),
            "first_token_from_cold_start_ms": summary(cold),
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
