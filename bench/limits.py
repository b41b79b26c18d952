"""Goes past each limit of docs/api.md, measures the cost below it, and waits out the time limits.

Prints Markdown tables. Fails on a refusal that is unclear or over a cap, and on a cost that grows
much faster than its input. The model is tiny, so that the figures are the server's own.
"""

import argparse
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from .lab import DEV_CACHE, ROOT, Lab
from .process import Failure, Json, Process, counter, expect
from .wire import Answer, exchange, head, is_answered, post, receive, send

MIB = 1 << 20
CONTEXT = 32_768
# The default slots and queue.
ADMITTED = 4 + 64
CHAT = "/v1/chat/completions"

# What a refusal may take, in time and in growth of peak memory.
MOST_SECONDS = 2.0
MOST_MIB = 256
# The same for a request at a limit, and for the bodies that fill theirs.
MOST_SECONDS_AT_A_LIMIT = 10.0
MOST_MIB_AT_A_LIMIT = 768
# How much more ten times the input may cost.
MOST_RATIO = 20

Request = list[bytes]


class Server:
    """The server and its worker, measured together."""

    def __init__(self, process: Process) -> None:
        process.start("--context-length", str(CONTEXT))
        assert process.child
        self.process, self.port, self.pid = process, process.port, process.child.pid
        self.worker: int = process.call("/server_info")["worker_pid"]

    def cpu_seconds(self) -> float:
        # The id that clock_getcpuclockid(3) gives, which Python does not wrap.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in (self.pid, self.worker))

    def peak_mib(self, reset: bool = False) -> float:
        total = 0
        for pid in self.pid, self.worker:
            if reset:
                Path(f"/proc/{pid}/clear_refs").write_text("5")
            total += counter(pid, "status", "VmHWM")
        return total / 1024

    def sockets(self) -> set[str]:
        targets = set()
        for descriptor in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                targets.add(os.readlink(descriptor))
        return {target for target in targets if target.startswith("socket:")}

    def in_flight(self) -> int:
        with self.process.request("/metrics", None) as response:
            lines = response.read().decode().splitlines()
        names = "snapserve_running_requests ", "snapserve_queued_requests "
        return sum(int(line.split()[1]) for line in lines if line.startswith(names))


def wait_until(what: str, holds: Callable[[], object], seconds: float = 30) -> None:
    began = time.monotonic()
    while not holds():
        if time.monotonic() > began + seconds:
            raise Failure(f"gave up after {seconds:.0f} s waiting for {what}")
        time.sleep(seconds / 600)


# Requests of a given size.


def turns(count: int) -> list[Json]:
    roles = "user", "assistant"
    return [{"role": roles[(count - at - 1) % 2], "content": f"it is {at}"} for at in range(count)]


def chat(**fields: object) -> Request:
    return post(CHAT, {"messages": turns(1), "max_tokens": 1, "ignore_eos": True} | fields)


def shaped(schema: Json) -> Request:
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def record(properties: int, required: bool) -> Json:
    fields = {f"field_{at}": {"type": "string"} for at in range(properties)}
    return {"type": "object", "properties": fields, "required": list(fields) if required else []}


def nested(levels: int) -> Json:
    inner = nested(levels - 1) if levels > 1 else {"type": "string"}
    return {"type": "object", "properties": {"inner": inner}}


def tools(count: int) -> list[Json]:
    return [{"function": {"name": f"f{at}", "parameters": record(2, True)}} for at in range(count)]


def words(size: int) -> str:
    return ("and so on, " * (size // 11 + 1))[:size]


def ignored(value: bytes) -> Request:
    """A body that is read and parsed, and asks for nothing more."""
    return post("/list_conversations", b'{"x":%b}' % value)


def zeros(count: int) -> Request:
    return ignored(b"[%b0]" % (b"0," * (count - 1)))


def choice(values: int) -> Request:
    return shaped({"enum": [f"v{at}" for at in range(values)]})


def pattern(size: int) -> Request:
    """Each letter is optional, which is the costliest kind that was found."""
    return shaped({"type": "string", "pattern": f"^{'a?' * (size // 2 - 1)}{'b' * (size % 2)}$"})


def bounded(repetitions: int) -> Request:
    lengths = [1000] * (repetitions // 1000) + [repetitions % 1000]
    return shaped({"prefixItems": [{"type": "string", "maxLength": most} for most in lengths]})


def blank(size: int) -> Request:
    return [head("/list_conversations", size), *[b" " * MIB] * (size // MIB), b" " * (size % MIB)]


def one_token() -> Request:
    return post("/generate", {"input_ids": [400], "sampling_params": {"max_new_tokens": 1}})


# Past a limit.


@dataclass(frozen=True)
class Outcome:
    answers: list[Answer]
    seconds: float


# Goes this far, and gives the answers to what was too much.
Attempt = Callable[[Server, int], Outcome]


@dataclass(frozen=True)
class Limit:
    name: str
    limit: int
    status: int
    attempt: Attempt
    # What the refusal must say, if not the limit as a number.
    says: str | None = None
    far: int | None = None
    most_mib: int = MOST_MIB


def slowest(server: Server, requests: list[Request]) -> Outcome:
    """One after another, and each keeps its connection."""
    answers, seconds = [], 0.0
    with ExitStack() as held:
        for request in requests:
            began = time.perf_counter()
            answers.append(receive(held.enter_context(send(server.port, request))))
            seconds = max(seconds, time.perf_counter() - began)
    return Outcome(answers, seconds)


def single(request: Callable[[int], Request]) -> Attempt:
    return lambda server, size: slowest(server, [request(size)])


@contextmanager
def stopped(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def crowd_queue(server: Server, count: int) -> Outcome:
    with stopped(server.worker), ExitStack() as held:
        for _ in range(ADMITTED):
            held.enter_context(send(server.port, one_token()))
        wait_until("a full queue", lambda: server.in_flight() == ADMITTED)
        return slowest(server, [one_token()] * (count - ADMITTED))


def crowd_connections(server: Server, count: int) -> Outcome:
    with ExitStack() as held:
        for _ in range(4096):
            held.enter_context(link := send(server.port, ignored(b"0")))
            expect("the status below the limit on connections", receive(link).status, 200)
        return slowest(server, [one_token()] * (count - 4096))


def crowd_bodies(server: Server, mebibytes: int) -> Outcome:
    """Bodies of the largest size, each a byte short, so that none can finish."""
    unfinished = [head(CHAT, 32 * MIB), b" " * (32 * MIB - 1)]
    links, seconds = [], 0.0
    with ExitStack() as held:
        for _ in range(-(-mebibytes // 32)):
            began = time.perf_counter()
            links.append(held.enter_context(send(server.port, unfinished)))
            seconds = max(seconds, time.perf_counter() - began)
        wait_until("a refusal", lambda: any(map(is_answered, links)))
        expect("a small body's status meanwhile", exchange(server.port, one_token()).status, 200)
        return Outcome([receive(link) for link in links if is_answered(link)], seconds)


LIMITS = [
    Limit("Body, bytes", 32 * MIB, 413, single(blank), "32 MiB"),
    Limit("JSON values", 2_000_000, 413, single(lambda n: zeros(n - 1)), far=16_000_000),
    Limit("Nesting", 100, 400, single(lambda n: ignored(b"[" * (n - 1) + b"]" * (n - 1))), far=MIB),
    Limit("Messages", 20_000, 400, single(lambda n: chat(messages=turns(n)))),
    Limit("Tools", 1024, 400, single(lambda n: chat(tools=tools(n)))),
    Limit(
        "All tools, bytes", 2 * MIB, 400, single(lambda n: chat(tools=[{"name": words(n - 13)}]))
    ),
    Limit(
        "`chat_template_kwargs`, bytes",
        MIB,
        400,
        single(lambda n: chat(chat_template_kwargs={"x": words(n - 8)})),
    ),
    Limit("Schema, bytes", 256 << 10, 400, single(lambda n: shaped({"title": words(n - 12)}))),
    Limit(
        "Schema, optional properties",
        1000,
        400,
        single(lambda n: shaped(record(n, False))),
        far=8000,
    ),
    Limit("Schema, `enum` values", 10_000, 400, single(choice), far=25_000),
    Limit("Schema, bytes of a `pattern`", 2048, 400, single(pattern)),
    Limit("Schema, repetitions", 500_000, 400, single(bounded)),
    Limit("Stop strings", 64, 400, single(lambda n: chat(stop=["never"] * n)), far=MIB),
    Limit("Stop string, bytes", 1024, 400, single(lambda n: chat(stop=words(n))), far=30 * MIB),
    Limit("`stop_token_ids`", 4096, 400, single(lambda n: chat(stop_token_ids=[7] * n))),
    Limit("`logit_bias`", 4096, 400, single(lambda n: chat(logit_bias=dict.fromkeys(range(n), 1)))),
    Limit("`top_logprobs`", 100, 400, single(lambda n: chat(top_logprobs=n))),
    Limit("Prompts", 2048, 400, single(lambda n: post("/v1/embeddings", {"input": ["a"] * n}))),
    Limit(
        "Prompt, tokens", CONTEXT, 400, single(lambda n: post("/encode", {"input_ids": [7] * n}))
    ),
    Limit(
        "Text to tokenise, bytes",
        4 * MIB,
        400,
        single(lambda n: post("/tokenize", {"prompt": [words(n - 1), "a"]})),
        far=31 * MIB,
    ),
    Limit("`cache_salt`, bytes", 1024, 400, single(lambda n: chat(cache_salt=words(n)))),
    Limit("Listing", 10_000, 400, single(lambda n: post("/list_conversations", {"limit": n}))),
    Limit(
        "Headers, bytes", 128 << 10, 431, single(lambda n: [head(CHAT, 0, f"x: {n:0{n}}\r\n")]), ""
    ),
    Limit("Running and queued", ADMITTED, 429, crowd_queue, "--max-queued-requests"),
    Limit("Connections", 4096, 429, crowd_connections, far=5000),
    Limit("All bodies, MiB", 512, 429, crowd_bodies, far=2048, most_mib=MOST_MIB_AT_A_LIMIT),
]


def refusals(process: Process, faults: list[str]) -> Iterator[list[str]]:
    yield ["Limit", "Status", "Just past: ms", "MiB", "Far past", "ms", "MiB"]
    for limit in LIMITS:
        far, cells = limit.far or 10 * limit.limit, []
        says = str(limit.limit) if limit.says is None else limit.says
        for size in limit.limit + 1, far:
            # A new process, whose heap has no freed memory to hide growth in.
            server = Server(process)
            before = server.peak_mib(reset=True)
            outcome = limit.attempt(server, size)
            grown, what = server.peak_mib() - before, f"{limit.name} at {size}"
            unclear = {
                a for a in outcome.answers if a.status != limit.status or says not in a.message
            }
            if unclear:
                faults.append(f"{what}: wanted {limit.status} saying {says!r}, got {unclear}")
            if outcome.seconds > MOST_SECONDS or grown > limit.most_mib:
                faults.append(f"{what}: the refusal took {outcome.seconds:.1f} s, {grown:.0f} MiB")
            wait_until(
                f"service after {what}", lambda: exchange(process.port, chat()).status == 200
            )
            cells.append([f"{outcome.seconds * 1e3:.0f}", f"{max(grown, 0):.0f}"])
        status = str(outcome.answers[0].status)
        yield [f"{limit.name}: {limit.limit:,}", status, *cells[0], f"{far:,}", *cells[1]]


# Below a limit. A prompt is stored by its first use, so later ones cost only what is around it.

COSTS: list[tuple[str, int, Callable[[int], list[Request]]]] = [
    ("Body, bytes", 100_000, lambda n: [ignored(b'"%b"' % words(n).encode())]),
    ("JSON values", 10_000, lambda n: [zeros(n)]),
    ("Text to tokenise, bytes", 20_000, lambda n: [post("/tokenize", {"prompt": words(n)})]),
    ("One word to tokenise, bytes", 2000, lambda n: [post("/tokenize", {"prompt": "e" * n})]),
    ("Messages to tokenise", 1000, lambda n: [post("/tokenize_chat", {"messages": turns(n)})]),
    ("Messages of a stored chat", 50, lambda n: [chat(messages=turns(n))]),
    ("Tools, one call required", 5, lambda n: [chat(tools=tools(n), tool_choice="required")]),
    ("Schema, required properties", 50, lambda n: [shaped(record(n, True))]),
    ("Schema, optional properties", 10, lambda n: [shaped(record(n, False))]),
    ("Schema, `enum` values", 100, lambda n: [choice(n)]),
    ("Schema, bytes of a `pattern`", 20, lambda n: [pattern(n)]),
    ("Schema, levels", 4, lambda n: [shaped(nested(n))]),
    ("Stop strings, 64 tokens", 6, lambda n: [chat(stop=["never"] * n, max_tokens=64)]),
    ("`stop_token_ids`, 64 tokens", 100, lambda n: [chat(stop_token_ids=[7] * n, max_tokens=64)]),
    ("`logit_bias`", 100, lambda n: [chat(logit_bias=dict.fromkeys(range(n), 1))]),
    ("`top_logprobs`, 64 tokens", 10, lambda n: [chat(top_logprobs=n, max_tokens=64)]),
    ("Prompts", 20, lambda n: [post("/v1/embeddings", {"input": ["a"] * n})]),
    ("Requests at once", 6, lambda n: [one_token()] * n),
    ("Connections at once", 100, lambda n: [ignored(b"0")] * n),
    ("Bodies of 1 MiB at once", 4, lambda n: [ignored(b'"%b"' % words(MIB).encode())] * n),
]


def cpu_ms(server: Server, name: str, requests: list[Request]) -> float:
    before = server.cpu_seconds()
    with ExitStack() as held:
        links = [held.enter_context(send(server.port, request)) for request in requests]
        expect(f"{name}: the answer", set(map(receive, links)), {Answer(200, "")})
    return (server.cpu_seconds() - before) * 1e3


def costs(process: Process, faults: list[str]) -> Iterator[list[str]]:
    yield ["Input", "Usual size", "CPU ms", "At ten times", "Ratio"]
    server = Server(process)
    for name, usual, build in COSTS:
        sizes = build(usual), build(10 * usual)
        # The least of several, in turn: whatever else the machine does can only add.
        rounds = [[cpu_ms(server, name, requests) for requests in sizes] for _ in range(7)]
        small, large = map(min, zip(*rounds, strict=True))
        if large > MOST_RATIO * small:
            faults.append(f"{name}: ten times the size costs {large / small:.0f} times as much")
        yield [name, f"{usual:,}", f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}"]


# The costliest requests that were found within the limits.

EXTREMES: list[tuple[str, Callable[[], Request]]] = [
    ("2,000,000 values, in objects", lambda: ignored(b"[%b0]" % (b'{"a":0},' * 999_999))),
    ("20,000 messages to tokenise", lambda: post("/tokenize_chat", {"messages": turns(20_000)})),
    ("4 MiB to tokenise, in one word", lambda: post("/tokenize", {"prompt": "e" * 4 * MIB})),
    ("4 MiB of special tokens", lambda: post("/tokenize", {"prompt": "<|im_end|>" * 419_430})),
    ("1,000 optional properties", lambda: shaped(record(1000, False))),
    ("10,000 `enum` values", lambda: choice(10_000)),
    ("A `pattern` of 2,048 bytes", lambda: pattern(2048)),
    ("500,000 repetitions", lambda: bounded(500_000)),
    ("1 MiB of template variables", lambda: chat(chat_template_kwargs={"x": [{"a": 0}] * 131_000})),
]


def extremes(process: Process, faults: list[str]) -> Iterator[list[str]]:
    yield ["At the limit", "CPU ms", "MiB"]
    for name, build in EXTREMES:
        server = Server(process)
        before = server.peak_mib(reset=True)
        cost, grown = cpu_ms(server, name, [build()]), server.peak_mib() - before
        if cost > MOST_SECONDS_AT_A_LIMIT * 1e3 or grown > MOST_MIB_AT_A_LIMIT:
            faults.append(f"{name}: it took {cost / 1e3:.1f} s of CPU and {grown:.0f} MiB")
        yield [name, f"{cost:.0f}", f"{grown:.0f}"]


# The time limits: what a client sends before it goes quiet, the limit, and the status that it gets.

ENDLESS = {"max_new_tokens": 3000, "ignore_eos": True}
SILENCES = [
    ("An idle connection", ignored(b"0"), 75, None),
    ("Unfinished headers", [head(CHAT, 0)[:-2]], 75, None),
    ("A late body", [head(CHAT, 10), b"{"], 120, 408),
    ("An import that stops sending", [head("/import_snapshot", MIB)], 120, 400),
    (
        "A stream that is not read",
        post("/generate", {"input_ids": [400], "sampling_params": ENDLESS, "stream": True}),
        120,
        None,
    ),
]


def server_end(server: Server, link: socket.socket) -> str | None:
    """How the other end of `link` appears among the server's descriptors, once it is accepted."""
    ports = f":{server.port:04X}", f":{link.getsockname()[1]:04X}"
    for row in map(str.split, Path("/proc/net/tcp").read_text().splitlines()):
        if (row[1][-5:], row[2][-5:]) == ports and row[9] != "0":
            return f"socket:[{row[9]}]"
    return None


def silences(server: Server, faults: list[str]) -> list[list[str]]:
    def wait_out(name: str, request: Request, limit: int, status: int | None) -> list[str]:
        began = time.monotonic()
        with send(server.port, request) as link:
            wait_until(f"{name}: its acceptance", lambda: server_end(server, link))
            end = server_end(server, link)
            wait_until(f"{name}: its end", lambda: end not in server.sockets(), 2 * limit)
            waited = time.monotonic() - began
            answer = status and receive(link).status
        if answer != status or not limit <= waited <= limit + 15:
            faults.append(f"{name}: ended after {waited:.0f} s with the status {answer}")
        return [name, str(limit), f"{waited:.0f}", str(answer or "none")]

    with ThreadPoolExecutor(len(SILENCES)) as pool:
        rows = pool.map(lambda silence: wait_out(*silence), SILENCES)
        return [["Quiet client", "Limit, s", "Closed after, s", "Status"], *rows]


def show(rows: Iterator[list[str]]) -> None:
    for at, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if at == 0:
            print("|---" + "|--:" * (len(row) - 1) + "|")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/limits", description=__doc__)
    parser.add_argument("--snapserve", type=Path, default=ROOT / "target/release/snapserve")
    binary = parser.parse_args().snapserve.resolve()
    if not (binary.is_file() and os.access(binary, os.X_OK)):
        parser.error(f"{binary} is not a program")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < 8192:
        raise Failure(f"this needs 8,192 open files, and `ulimit -Hn` is {most_files}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    faults: list[str] = []
    with TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        lab = Lab(binary, 1, DEV_CACHE / "bench/models", Path(folder, "stores"))
        with lab.experiment():
            waits = pool.submit(silences, Server(lab.ours_small(1, "quiet")), faults)
            show(refusals(lab.ours_small(1, "past"), faults))
            show(costs(lab.ours_small(1, "below"), faults))
            show(extremes(lab.ours_small(1, "at"), faults))
            show(iter(waits.result()))
    if faults:
        raise Failure("\n".join(faults))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"limits: {failure}")
