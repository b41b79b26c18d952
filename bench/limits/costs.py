"""Up to a limit, cost must grow in proportion and stay bounded."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from ..process import Process, expect
from .bystander import Bystander
from .requests import (
    MIB,
    Request,
    bounded,
    chain,
    chat,
    choice,
    conversation,
    counted,
    followed,
    ignored,
    message,
    namespace,
    nested,
    one_token,
    overlapping,
    overlong,
    pattern,
    record,
    shaped,
    tools,
    turns,
    unions,
    verbose,
    words,
    zeros,
)
from .server import Server
from .wire import Answer, post, receive, send

# How much more ten times the input may cost.
MOST_RATIO = 20
# What a request at a limit may take, in CPU time and in growth of peak memory.
MOST_SECONDS = 10.0
MOST_MIB = 768

# A prompt is stored by its first use, so later ones cost only what is around it.

COSTS: list[tuple[str, int, Callable[[int], list[Request]]]] = [
    ("Body, bytes", 100_000, lambda n: [ignored(b'"%b"' % words(n).encode())]),
    ("JSON values", 10_000, lambda n: [zeros(n)]),
    ("Text to tokenise, bytes", 20_000, lambda n: [post("/tokenize", {"prompt": words(n)})]),
    ("One word to tokenise, bytes", 2000, lambda n: [post("/tokenize", {"prompt": "e" * n})]),
    ("Messages to tokenise", 1000, lambda n: [post("/tokenize_chat", {"messages": turns(n)})]),
    ("Messages of a stored chat", 50, lambda n: [chat(messages=turns(n))]),
    ("Messages to truncate", 2000, lambda n: [overlong(n)]),
    ("Anthropic's messages", 50, lambda n: [message(messages=turns(n))]),
    ("Items to count", 1000, lambda n: [counted(input=turns(n))]),
    ("Items of a new conversation", 1000, lambda n: [conversation(items=turns(n))]),
    ("Tools in a namespace", 100, lambda n: [counted(tools=namespace(n))]),
    ("Choices", 12, lambda n: [chat(n=n)]),
    ("Tools, one call required", 5, lambda n: [chat(tools=tools(n), tool_choice="required")]),
    ("Schema, required properties", 50, lambda n: [shaped(record(n, True))]),
    ("Schema, optional properties", 10, lambda n: [shaped(record(n, False))]),
    ("Schema, `enum` values", 100, lambda n: [choice(n)]),
    ("Schema, bytes of a `pattern`", 20, lambda n: [pattern(n)]),
    ("Schema, levels", 4, lambda n: [shaped(nested(n))]),
    ("Schema, levels of unions, 200 tokens", 4, lambda n: [followed(unions(n))]),
    ("Long schemas at once", 4, lambda n: [chain(500)] * n),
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


def costs(process: Process, bystander: Bystander, faults: list[str]) -> Iterator[list[str]]:
    yield ["Input", "Usual size", "CPU ms", "At ten times", "Ratio"]
    server = Server(process)
    for name, usual, build in COSTS:
        sizes = build(usual), build(10 * usual)
        # The least of several, in turn: whatever else the machine does can only add.
        rounds = [[cpu_ms(server, name, requests) for requests in sizes] for _ in range(7)]
        small, large = map(min, zip(*rounds, strict=True))
        # In a round of its own, because its calls take CPU time too.
        with bystander.watching(server.port, name):
            cpu_ms(server, name, sizes[1])
        if large > MOST_RATIO * small:
            faults.append(f"{name}: ten times the size costs {large / small:.0f} times as much")
        yield [name, f"{usual:,}", f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}"]


# The costliest requests that were found within the limits.

EXTREMES: list[tuple[str, Callable[[], Request]]] = [
    ("2,000,000 values, in objects", lambda: ignored(b"[%b0]" % (b'{"a":0},' * 999_999))),
    ("20,000 messages to tokenise", lambda: post("/tokenize_chat", {"messages": turns(20_000)})),
    ("20,000 items of a new conversation", lambda: conversation(items=turns(20_000))),
    ("4 MiB to tokenise, in one word", lambda: post("/tokenize", {"prompt": "e" * 4 * MIB})),
    ("4 MiB of special tokens", lambda: post("/tokenize", {"prompt": "<|im_end|>" * 419_430})),
    ("4,000 optional properties", lambda: followed(record(4000, False))),
    ("25,000 `enum` values", lambda: choice(25_000)),
    ("A `pattern` of 8,192 bytes", lambda: pattern(8192)),
    ("Patterns that overlap", lambda: followed(overlapping(20))),
    ("5,000,000 repetitions", lambda: bounded(5_000_000)),
    ("5,000 levels behind references", lambda: chain(5000)),
    ("128 MiB of replies", lambda: verbose(128)),
    ("1 MiB of template variables", lambda: chat(chat_template_kwargs={"x": [{"a": 0}] * 131_000})),
]


def extremes(process: Process, bystander: Bystander, faults: list[str]) -> Iterator[list[str]]:
    yield ["At the limit", "CPU ms", "MiB"]
    for name, build in EXTREMES:
        server = Server(process)
        with bystander.watching(server.port, name):
            before = server.peak_mib(reset=True)
            cost = cpu_ms(server, name, [build()])
            grown = server.peak_mib() - before
        if cost > MOST_SECONDS * 1e3 or grown > MOST_MIB:
            faults.append(f"{name}: it took {cost / 1e3:.1f} s of CPU and {grown:.0f} MiB")
        yield [name, f"{cost:.0f}", f"{grown:.0f}"]
