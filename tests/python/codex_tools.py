"""Codex's kinds of tool, through the official client, which validates every event strictly.

The server's model always calls `find` and then `patch`. Reads `{"url": ..., "context": ...}` from
standard input, and prints the names of the checks that passed.
"""

import json
import sys

from openai import BadRequestError, OpenAI
from openai_shapes import connect

SETTINGS = json.load(sys.stdin)
FIND = {
    "type": "function",
    "name": "find",
    "parameters": {"type": "object", "properties": {"word": {"type": "string"}}},
    "strict": False,
}
TOOLS = [
    {"type": "namespace", "name": "files", "description": "The project's files.", "tools": [FIND]},
    {"type": "custom", "name": "patch", "description": "Edits a file."},
    {"type": "web_search"},
]
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}
TASK = {"role": "user", "content": "Mend the typo."}
REQUEST = {"model": "m", "input": [TASK], "tools": TOOLS, "store": False, "prompt_cache_key": "one"}


def run(client: OpenAI, **fields: object) -> tuple[list, object]:
    """The items as Codex reads them, and the response."""
    events = list(client.responses.create(**REQUEST | fields, stream=True))
    assert events[-1].type == "response.completed", events[-1]
    items = [event.item for event in events if event.type == "response.output_item.done"]
    assert items == events[-1].response.output
    return items, events[-1].response


def calls(client: OpenAI) -> None:
    (find, patch), response = run(client)
    assert (find.type, find.namespace, find.name) == ("function_call", "files", "find")
    assert json.loads(find.arguments) == {"word": "teh"}
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "-teh\n+the")
    assert response.omitted_tools == ["web_search"]


def results(client: OpenAI) -> None:
    (find, patch), first = run(client)
    history = [TASK, *(call.to_dict() | {"id": "changed"} for call in (find, patch))]
    history += [{"type": "function_call_output", "call_id": find.call_id, "output": [IMAGE]}]
    history += [{"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done."}]
    _, second = run(client, input=history)
    # A reply's last token is sampled, and never evaluated.
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def additional_tools(client: OpenAI) -> None:
    item = {"type": "additional_tools", "role": "developer", "tools": TOOLS[1:]}
    (_, patch), response = run(client, input=[item, TASK], tools=TOOLS[:1])
    assert patch.type == "custom_tool_call"
    assert response.usage.input_tokens == run(client)[1].usage.input_tokens


def images(client: OpenAI) -> None:
    shown = {"role": "user", "content": [IMAGE]}
    run(client, input=[shown, TASK])
    try:
        run(client, input=[TASK, shown])
    except BadRequestError as error:
        assert error.param == "input[1].content[0]"
    else:
        raise AssertionError("a new image was accepted")


def one_call(client: OpenAI) -> None:
    items, _ = run(client, parallel_tool_calls=False)
    assert [item.name for item in items] == ["find"]


def overflow(client: OpenAI) -> None:
    # The client's list of error codes lacks the one that Codex looks for.
    lenient = connect(str(client.base_url), strict=False)
    request = REQUEST | {"input": "a" * SETTINGS["context"], "extra_headers": {"session-id": "one"}}
    *_, last = lenient.responses.create(**request, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def main() -> None:
    client = connect(SETTINGS["url"] + "/v1")
    checks = [calls, results, additional_tools, images, one_call, overflow]
    for check in checks:
        check(client)
    print(json.dumps([check.__name__ for check in checks]))


if __name__ == "__main__":
    main()
