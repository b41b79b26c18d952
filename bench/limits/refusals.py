"""Past a limit, the refusal must be clear, quick and small."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from ..process import Process, expect, wait_until
from .bystander import Bystander
from .requests import (
    CHAT,
    MIB,
    Request,
    blank,
    chain,
    chat,
    conversation,
    counted,
    endless,
    ignored,
    message,
    namespace,
    one_token,
    pattern,
    results,
    shaped,
    tools,
    turns,
    verbose,
    words,
    zeros,
)
from .server import ADMITTED, CONTEXT, Server
from .wire import Answer, exchange, head, is_answered, post, receive, send

# What a refusal may take, in time and in growth of peak memory.
MOST_SECONDS = 2.0
MOST_MIB = 256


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
    flags: tuple[str, ...] = ()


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


def listing(path: str, **fields: object) -> Attempt:
    return single(lambda size: post(path, fields | {"limit": size}))


def crowd_queue(server: Server, count: int) -> Outcome:
    """Endless replies fill the slots, and as many again as may wait."""
    with ExitStack() as held:
        for _ in range(ADMITTED):
            held.enter_context(send(server.port, endless()))
        wait_until("a full queue", lambda: server.in_flight() >= ADMITTED)
        # The count may have included the bystander's call.
        time.sleep(0.1)
        return slowest(server, [one_token()] * (count - ADMITTED))


def crowd_connections(server: Server, count: int) -> Outcome:
    with ExitStack() as held:
        # The bystander has one.
        for _ in range(4095):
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


def crowd_objects(server: Server, mebibytes: int) -> Outcome:
    """Bodies of tiny objects, each some 120 MiB once parsed, that all end at the same moment."""
    start, body = ignored(b"[%b0]" % (b'{"a":0},' * 250_000))
    with ExitStack() as held:
        count = mebibytes // 120 + 8
        links = [held.enter_context(send(server.port, [start, body[:-1]])) for _ in range(count)]
        began = time.perf_counter()
        for link in links:
            link.sendall(body[-1:])
        wait_until("an answer", lambda: any(map(is_answered, links)))
        seconds = time.perf_counter() - began
        refused = [answer for answer in map(receive, links) if answer.status != 200]
    expect("whether any of the bodies was refused", bool(refused), True)
    return Outcome(refused, seconds)


LIMITS = [
    Limit("Body, bytes", 32 * MIB, 413, single(blank), "32 MiB"),
    Limit("JSON values", 2_000_000, 413, single(lambda n: zeros(n - 1)), far=16_000_000),
    Limit("Nesting", 100, 400, single(lambda n: ignored(b"[" * (n - 1) + b"]" * (n - 1))), far=MIB),
    Limit("Messages", 20_000, 400, single(lambda n: chat(messages=turns(n)))),
    Limit("Anthropic's results", 20_000, 400, single(lambda n: message(messages=results(n)))),
    Limit("A response's items", 20_000, 400, single(lambda n: counted(input=turns(n)))),
    Limit("A conversation's items", 20_000, 400, single(lambda n: conversation(items=turns(n)))),
    Limit("Anthropic's tools", 1024, 400, single(lambda n: message(tools=[{"name": "f"}] * n))),
    Limit("Tools in a namespace", 1024, 400, single(lambda n: counted(tools=namespace(n)))),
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
    Limit("Schema, bytes of a `pattern`", 8192, 400, single(pattern)),
    Limit("Schema, levels behind references", 5000, 400, single(chain), far=12_000),
    Limit("Stop strings", 64, 400, single(lambda n: chat(stop=["never"] * n)), far=MIB),
    Limit(
        "`stop_sequences`", 64, 400, single(lambda n: message(stop_sequences=["a"] * n)), far=MIB
    ),
    Limit("Stop string, bytes", 1024, 400, single(lambda n: chat(stop=words(n))), far=30 * MIB),
    Limit("`stop_token_ids`", 4096, 400, single(lambda n: chat(stop_token_ids=[7] * n))),
    Limit("`logit_bias`", 4096, 400, single(lambda n: chat(logit_bias=dict.fromkeys(range(n), 1)))),
    Limit("`top_logprobs`", 100, 400, single(lambda n: chat(top_logprobs=n))),
    Limit("`n`", 128, 400, single(lambda n: chat(n=n))),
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
    Limit(
        "`metadata`, bytes",
        4096,
        400,
        single(lambda n: conversation(metadata={"x": words(n - 8)})),
        far=30 * MIB,
    ),
    Limit(
        "`rid`, bytes",
        255,
        400,
        single(lambda n: post("/abort_request", {"rid": "r" * n})),
        far=30 * MIB,
    ),
    Limit(
        "`Idempotency-Key`, bytes",
        255,
        400,
        single(lambda n: post("/v1/conversations", {}, f"idempotency-key: {n:0{n}}\r\n")),
    ),
    Limit("Conversations listed", 10_000, 400, listing("/list_conversations")),
    Limit("Sessions listed", 10_000, 400, listing("/list_sessions")),
    Limit("A session's states listed", 1000, 400, listing("/list_session_states", session_id="s")),
    Limit("Recent requests listed", 1000, 400, listing("/recent_requests")),
    Limit(
        "Headers, bytes", 128 << 10, 431, single(lambda n: [head(CHAT, 0, f"x: {n:0{n}}\r\n")]), ""
    ),
    Limit("Replies, MiB", 32, 413, single(verbose), "32 MiB", flags=("--max-memory-gb", "0.5")),
    Limit("Running and queued", ADMITTED, 429, crowd_queue, "--max-queued-requests"),
    Limit("Connections", 4096, 429, crowd_connections, far=5000),
    Limit("All bodies, MiB", 512, 429, crowd_bodies, far=2048, most_mib=768),
    Limit("All bodies of tiny objects, MiB", 512, 429, crowd_objects, far=2048, most_mib=768),
]


def refusals(process: Process, bystander: Bystander, faults: list[str]) -> Iterator[list[str]]:
    yield ["Limit", "Status", "Just past: ms", "MiB", "Far past", "ms", "MiB"]
    for limit in LIMITS:
        far, cells = limit.far or 10 * limit.limit, []
        says = str(limit.limit) if limit.says is None else limit.says
        for size in limit.limit + 1, far:
            # A new process, whose heap has no freed memory to hide growth in.
            server = Server(process, *limit.flags)
            what = f"{limit.name} at {size}"
            with bystander.watching(server.port, what):
                before = server.peak_mib(reset=True)
                outcome = limit.attempt(server, size)
                grown = server.peak_mib() - before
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
