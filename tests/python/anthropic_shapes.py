"""Drives the Messages API with the official client, which validates every reply against its types.

The server's model always thinks, says a sentence and calls `weather`, and reads prompts as bytes.
Reads `{"url": ..., "key": ..., "context": ...}` from standard input, and prints the names of the
checks that passed.
"""

import json
import re
import sys

import anthropic
from anthropic import Anthropic
from anthropic.types import ErrorResponse

QUESTION = {"role": "user", "content": "Will it rain?"}
WEATHER = {
    "name": "weather",
    "description": "Forecasts.",
    "input_schema": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
PROMPT = {"model": "m", "messages": [QUESTION], "tools": [WEATHER]}
REQUEST = PROMPT | {"max_tokens": 200}


def connect(url: str, **key: str) -> Anthropic:
    return Anthropic(
        base_url=url,
        **key,
        max_retries=0,
        timeout=420,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def prompt_tokens(message: anthropic.types.Message) -> int:
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def assert_is_whole(message: anthropic.types.Message) -> None:
    thought, text, call = message.content
    assert (thought.thinking, text.text) == ("Look it up.", "One moment."), message
    assert thought.signature
    assert (call.name, call.input) == ("weather", {"city": "Oslo"}), call
    assert message.stop_reason == "tool_use"


def refusal(client: Anthropic, kind: type[anthropic.APIStatusError], **fields: object) -> str:
    try:
        client.messages.create(**REQUEST | fields)
    except kind as error:
        reported = ErrorResponse.model_validate(error.body).error
        return f"{reported.type}: {reported.message}"
    raise AssertionError(f"{fields} was accepted")


def reply(client: Anthropic, _: dict) -> None:
    first, again = client.messages.create(**REQUEST), client.messages.create(**REQUEST)
    assert_is_whole(first)
    assert first.usage.cache_read_input_tokens == 0
    assert again.usage.cache_read_input_tokens > again.usage.input_tokens
    assert prompt_tokens(again) == first.usage.input_tokens
    assert again.reuse["reused_tokens"] == again.usage.cache_read_input_tokens


def stream(client: Anthropic, _: dict) -> None:
    with client.messages.stream(**REQUEST) as live:
        streamed = live.get_final_message()
    assert_is_whole(streamed)
    whole = client.messages.create(**REQUEST)
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens

    kinds = " ".join(event.type for event in client.messages.create(**REQUEST, stream=True))
    block = "content_block_start (content_block_delta )+content_block_stop "
    assert re.fullmatch(f"message_start ({block}){{3}}message_delta message_stop", kinds), kinds


def tool_result(client: Anthropic, _: dict) -> None:
    first = client.messages.create(**REQUEST)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for content in "Wet.", [{"type": "text", "text": "Dry."}, image]:
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": content}
        messages = [QUESTION, first.to_param(), {"role": "user", "content": [result]}]
        second = client.messages.create(**REQUEST | {"messages": messages})
        # A reply's last token is sampled, and never evaluated.
        written = prompt_tokens(first) + first.usage.output_tokens - 1
        assert second.usage.cache_read_input_tokens >= written, (first.usage, second.usage)


def tool_choice(client: Anthropic, _: dict) -> None:
    schema = {"type": "object", "properties": {"zone": {"enum": ["UTC"]}}, "required": ["zone"]}
    clock = {"name": "clock", "input_schema": schema | {"additionalProperties": False}}
    search = {"type": "web_search_20250305", "name": "web_search"}
    request = REQUEST | {"tools": [WEATHER, clock, search]}
    named = client.messages.create(**request, tool_choice={"type": "tool", "name": "clock"})
    assert (named.content[-1].name, named.content[-1].input) == ("clock", {"zone": "UTC"}), named
    assert named.omitted_tools == [search["type"]]

    none = client.messages.create(**request, tool_choice={"type": "none"})
    assert none.stop_reason != "tool_use" and all(it.type != "tool_use" for it in none.content)


def endings(client: Anthropic, _: dict) -> None:
    cut = client.messages.create(**REQUEST | {"max_tokens": 3})
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 3)
    stopped = client.messages.create(**REQUEST, stop_sequences=[" moment"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " moment")
    assert stopped.content[-1].text == "One"
    # Agents ask for more than a small context holds.
    assert_is_whole(client.messages.create(**REQUEST | {"max_tokens": 32_000}))


def prefill(client: Anthropic, _: dict) -> None:
    begun = {"role": "assistant", "content": "It will"}
    plain = client.messages.create(**REQUEST)
    continued = client.messages.create(**PROMPT | {"messages": [QUESTION, begun]}, max_tokens=1)
    assert prompt_tokens(continued) == prompt_tokens(plain) + len(begun["content"])


def count_tokens(client: Anthropic, _: dict) -> None:
    def count(**fields: object) -> int:
        return client.messages.count_tokens(**PROMPT | fields).input_tokens

    assert count() == prompt_tokens(client.messages.create(**REQUEST))
    assert count() == client.beta.messages.count_tokens(**PROMPT).input_tokens
    rule = {"type": "text", "text": "Be brief."}
    billing = {"type": "text", "text": "x-anthropic-billing-header: build=1;"}
    assert count(system=[billing, rule]) == count(system=[rule]) == count() + len(rule["text"])


def keys(client: Anthropic, settings: dict) -> None:
    assert_is_whole(connect(settings["url"], auth_token=settings["key"]).messages.create(**REQUEST))
    stranger = connect(settings["url"], api_key="another")
    assert refusal(stranger, anthropic.AuthenticationError).startswith("authentication_error")


def errors(client: Anthropic, settings: dict) -> None:
    def bad(**fields: object) -> str:
        return refusal(client, anthropic.BadRequestError, **fields)

    assert bad(messages=[]).startswith("invalid_request_error: `messages`")
    assert "`tool_choice`" in bad(tool_choice={"type": "tool", "name": "absent"})
    document = {"type": "document", "source": {"type": "url", "url": "file:a.pdf"}}
    assert "`messages[0].content[0].type`" in bad(messages=[QUESTION | {"content": [document]}])

    long = [QUESTION | {"content": "a" * settings["context"]}]
    length = client.messages.count_tokens(**PROMPT | {"messages": long}).input_tokens
    for streamed in False, True:
        message = bad(messages=long, stream=streamed)
        words = rf"invalid_request_error: prompt is too long: {length} tokens > \d+ maximum"
        assert re.match(words, message), message


def main() -> None:
    settings = json.load(sys.stdin)
    client = connect(settings["url"], api_key=settings["key"])
    checks = [reply, stream, tool_result, tool_choice, endings, prefill, count_tokens, keys, errors]
    for check in checks:
        check(client, settings)
    print(json.dumps([check.__name__ for check in checks]))


if __name__ == "__main__":
    main()
