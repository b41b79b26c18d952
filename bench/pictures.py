"""Times a picture on SmolVLM: cold beside llama-server, and after a crash."""

import argparse
import base64
import io
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

from .lab import SNAPSERVE
from .process import Json, Process, expect, program
from .servers import CONTEXT, Ours

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawing(size: tuple[int, int], seed: int) -> Json:
    """A part of a message. No server has seen this picture before."""
    image = Image.new("RGB", size, (255, 255, 255 - seed))
    centre = size[0] // 2, size[1] // 2
    ImageDraw.Draw(image).circle(centre, min(size) // 3, fill="red")
    file = io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def first_token(
    server: Process, picture: Json, question: str, **fields: object
) -> tuple[float, Json]:
    """Its seconds, and the reply."""
    messages = [{"role": "user", "content": [picture, {"type": "text", "text": question}]}]
    request = {"messages": messages, "max_tokens": 1, "temperature": 0, **fields}
    began = time.perf_counter()
    reply = server.call("/v1/chat/completions", request | {"logprobs": True, "top_logprobs": 5})
    return time.perf_counter() - began, reply


def measure(given: argparse.Namespace, folder: Path) -> dict[str, list[float]]:
    ours = Ours(given.snapserve, MODEL, given.threads, folder / "ours", folder / "models")
    ours.start()
    # The peer gets the files that ours has converted.
    model, projector = sorted(
        (folder / "models/converted").glob("*.gguf"), key=lambda it: len(it.name)
    )
    command = [str(given.llama_server), "--model", str(model), "--mmproj", str(projector)]
    command += ["--threads", str(given.threads), "--ctx-size", str(CONTEXT)]
    peer = Process("llama-server", command, folder / "peer")
    seconds: dict[str, list[float]] = {"cold": [], "llama-server, cold": [], "after a crash": []}
    try:
        peer.start()
        for seed in range(given.rounds):
            picture, name = drawing(given.size, seed), f"picture-{seed}"
            took, cold = first_token(ours, picture, "What is this?", conversation_id=name)
            expect("the pictures that were encoded", cold["timings"].get("encoded_n"), 1)
            seconds["cold"].append(took)
            ours.call("/save_snapshot", {"conversation_id": name})
            seconds["llama-server, cold"].append(first_token(peer, picture, "What is this?")[0])

            assert ours.child
            ours.child.kill()
            ours.start()
            took, restored = first_token(ours, picture, "Which colour is it?", conversation_id=name)
            expect("the pictures encoded after a crash", restored["timings"].get("encoded_n"), None)
            seconds["after a crash"].append(took)
        _, again = first_token(ours, picture, "Which colour is it?", reuse="off")
        expect("the restored answer", restored["choices"], again["choices"])
        print(
            f"{cold['usage']['prompt_tokens']} tokens; the restored answer has the cold one's bits"
        )
    finally:
        ours.stop()
        peer.stop()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-pictures", description=__doc__)
    parser.add_argument("llama_server", type=program)
    parser.add_argument("--snapserve", type=program, default=SNAPSERVE)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768), metavar="PIXELS")
    with tempfile.TemporaryDirectory() as folder:
        for label, seconds in measure(parser.parse_args(), Path(folder)).items():
            print(f"{label}: {statistics.median(seconds):.3f} s")


if __name__ == "__main__":
    main()
