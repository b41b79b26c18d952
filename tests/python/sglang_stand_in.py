"""Stands in for an SGLang server without a model, and fails as SGLang does on a wrong-state call.

It writes how it was launched, and each call, as JSON lines to the file $STAND_IN_JOURNAL, while
that exists. Words in the file $STAND_IN_QUIRKS change what kind of server it is, at once.
"""

import argparse
import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NoReturn

Json = dict[str, Any]

TOKEN_SECONDS = 0.005
# A request outlives its client, and an abort takes the scheduler a moment.
LINGER_SECONDS = 2.0
ABORT_SECONDS = 0.2
TAGS = ["kv_cache", "weights", "cuda_graph"]


def note(**entry: object) -> None:
    if os.path.exists(path := os.environ["STAND_IN_JOURNAL"]):
        with open(path, "a") as journal:
            journal.write(json.dumps(entry) + "\n")


def quirk(name: str) -> bool:
    path = os.environ.get("STAND_IN_QUIRKS")
    return path is not None and name in Path(path).read_text().split()


def crash(cause: str) -> NoReturn:
    note(crash=cause)
    print(f"Traceback (most recent call last):\n{cause}", flush=True)
    os._exit(1)


@dataclass(eq=False)
class Request:
    aborted: bool = False


class Scheduler:
    def __init__(self, settings: argparse.Namespace) -> None:
        self.settings = settings
        self.paused = False
        self.frozen = False
        self.released: set[str] = set()
        self.running: set[Request] = set()
        self.weights_lost = False

    def pause(self, mode: str) -> None:
        self.paused = True
        if mode != "abort":
            self.frozen = True
            return
        if self.frozen and self.running:
            note(crash="an abort while frozen never ends")
            threading.Event().wait()
        for request in list(self.running):
            threading.Timer(ABORT_SECONDS, setattr, (request, "aborted", True)).start()

    def release(self, tags: list[str]) -> None:
        if self.running:
            crash("AssertionError: a release while busy")
        if self.released & set(tags):
            crash("RuntimeError: a second release")
        self.released |= set(tags)
        backed_up = self.settings.enable_weights_cpu_backup or quirk("gms")
        self.weights_lost |= "weights" in tags and not backed_up

    def resume(self, tags: list[str]) -> None:
        if not self.released >= set(tags):
            crash("KeyError: a resume of what was not released")
        self.released -= set(tags)

    def generate(self, count: int, connected: Callable[[], bool]) -> Iterator[int]:
        while self.paused:
            time.sleep(TOKEN_SECONDS)
        request, made, left_at = Request(), 0, None
        self.running.add(request)
        while made < count and not request.aborted:
            if self.released:
                crash("RuntimeError: a forward pass without memory")
            if made or self.frozen:
                time.sleep(TOKEN_SECONDS)
            if self.frozen:
                continue
            if left_at is None and not connected():
                left_at = time.monotonic()
                note(disconnected=True)
            if left_at is None:
                made += 1
                yield 0 if self.weights_lost else made
            elif time.monotonic() - left_at > LINGER_SECONDS:
                break
        self.running.remove(request)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    scheduler: Scheduler

    def log_message(self, format: str, *args: object) -> None:
        pass

    def reply(self, body: object, status: int = 200) -> None:
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def connected(self) -> bool:
        return not select.select([self.connection], [], [], 0)[0]

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        scheduler, settings = self.scheduler, self.scheduler.settings
        keyed = self.headers.get("authorization") == f"Bearer {settings.api_key}"
        if not (keyed or self.path.startswith("/health") or quirk("ignores-its-key")):
            return self.reply({"error": "Unauthorized"}, 401)
        note(call=self.path, body=body, headers=dict(self.headers))
        match self.path:
            case "/health":
                pass
            case "/health_generate":
                list(scheduler.generate(1, self.connected))
            case "/metrics":
                return self.reply(
                    "# TYPE sglang:num_running_reqs gauge\nsglang:num_running_reqs 0\n"
                )
            case "/server_info":
                metrics = settings.enable_forward_pass_metrics or quirk("metrics-came-on")
                return self.reply(vars(settings) | {"enable_forward_pass_metrics": metrics})
            case "/v1/models":
                return self.reply({"data": [{"id": settings.model_path, "max_model_len": 4096}]})
            case "/get_model_info":
                return self.reply({"model_path": settings.model_path})
            case "/generate" | "/v1/chat/completions":
                return self.generate(body)
            case "/pause_generation":
                scheduler.pause(body["mode"])
            case "/continue_generation":
                scheduler.paused = scheduler.frozen = False
            case "/flush_cache":
                return self.reply("", 400 if scheduler.running else 200)
            case "/release_memory_occupation":
                scheduler.release(body.get("tags") or TAGS)
            case "/resume_memory_occupation":
                scheduler.resume(body.get("tags") or TAGS)
            case "/save_snapshot" | "/list_snapshots" | "/restore_snapshot" if quirk("engram"):
                return self.snapshot(body)
            case _:
                return self.reply({"detail": "Not Found"}, 404)
        self.reply(None)

    do_GET = do_POST

    def generate(self, body: Json) -> None:
        count = body.get("sampling_params", {}).get("max_new_tokens", 1)
        if count < 0:
            return self.reply({"error": {"message": "max_new_tokens must be at least 0"}}, 400)
        tokens = self.scheduler.generate(count, self.connected)
        if not body.get("stream"):
            return self.reply({"output_ids": list(tokens)})
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.wfile.flush()
        for token in tokens:
            self.chunk(f"data: {json.dumps({'output_ids': [token]})}\n\n")
        self.chunk("data: [DONE]\n\n")
        self.chunk("")

    def chunk(self, text: str) -> None:
        try:
            self.connection.sendall(f"{len(text):x}\r\n{text}\r\n".encode())
        except OSError:
            self.close_connection = True

    def snapshot(self, body: Json) -> None:
        """With Engram's statuses: 200 for a failed save, and 500 for a missing snapshot."""
        if body.get("conversation_id") == "known":
            return self.reply({"success": True, "snapshots": [{"turn_number": 1}]})
        if self.path == "/save_snapshot":
            return self.reply({"success": False, "message": "Request not found"})
        foreign = body.get("conversation_id") == "foreign"
        message = "Model mismatch" if foreign else "No snapshots found"
        self.reply({"success": False, "message": message}, 500)


class Server(ThreadingHTTPServer):
    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            crash(repr(sys.exc_info()[1]))


def main() -> None:
    parser = argparse.ArgumentParser()
    for option in ["config", "model-path", "host", "port"]:
        parser.add_argument(f"--{option}")
    for switch in ["memory-saver", "weights-cpu-backup", "forward-pass-metrics", "metrics"]:
        parser.add_argument(f"--enable-{switch}", action="store_true")
    settings, _ = parser.parse_known_args()
    config = Path(settings.config).read_text()
    settings.api_key = json.loads(config)["api-key"]
    if quirk("before-0.5.8") and (admin_key := json.loads(config).get("admin-api-key")):
        parser.error(f"unrecognized arguments: --admin-api-key {admin_key}")
    print(f"server_args={vars(settings)}")

    # Helpers that outlive their parent, one of them in a session of its own.
    helpers = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
    pids = [os.getpid(), os.getppid(), *(helper.pid for helper in helpers)]
    note(arguments=sys.argv[1:], config=config, environment=dict(os.environ), pids=pids)
    if settings.enable_memory_saver and quirk("no-memory-saver"):
        crash("ModuleNotFoundError: No module named 'torch_memory_saver'")

    Handler.scheduler = Scheduler(settings)
    Server((settings.host, int(settings.port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
