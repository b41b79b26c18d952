"""Drives each OpenAI route with the official client, which validates every reply against its types.

Reads `{"url": ...}` from standard input, and prints the names of the checks that passed.
"""

import json
import sys
from typing import Literal

import openai
import pydantic
from openai import OpenAI

HELLO = [{"role": "user", "content": "Hello"}]


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    celsius: bool


def chat(client: OpenAI) -> None:
    request = {"model": "default", "messages": HELLO, "max_completion_tokens": 8, "seed": 1}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"reuse": "off"}}
    whole = client.chat.completions.create(**request)
    chunks = list(
        client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
    )
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert text == whole.choices[0].message.content
    assert chunks[-1].usage == whole.usage

    parsed = client.chat.completions.parse(model="m", messages=HELLO, response_format=Weather)
    assert isinstance(parsed.choices[0].message.parsed, Weather)
    assert client.models.retrieve("default") == client.models.list().data[0]


def tools(client: OpenAI) -> None:
    request = {"model": "m", "tools": [openai.pydantic_function_tool(Weather)]}
    with client.chat.completions.stream(**request, messages=HELLO, tool_choice="required") as live:
        message = live.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)

    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    reply = client.chat.completions.create(
        **request, messages=[*HELLO, message, result], max_completion_tokens=2
    )
    assert reply.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens / 2


def completions(client: OpenAI) -> None:
    request = {"model": "m", "temperature": 0, "logprobs": 2, "extra_body": {"reuse": "off"}}
    whole = client.completions.create(**request, prompt=["One two", "red"])
    # The client's type for a chunk forbids the null finish reason that OpenAI itself sends.
    lenient = connect(str(client.base_url), strict=False)
    chunks = lenient.completions.create(**request, prompt="red", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[1].text


def embeddings(client: OpenAI) -> None:
    request = {"model": "default", "input": ["One two", "red"], "extra_body": {"reuse": "off"}}
    floats = client.embeddings.create(**request, encoding_format="float")
    # The client asks for base64 by itself, and decodes it only after validation.
    lenient = connect(str(client.base_url), strict=False)
    decoded = lenient.embeddings.create(**request)
    for ours, theirs in zip(floats.data, decoded.data, strict=True):
        assert max(abs(a - b) for a, b in zip(ours.embedding, theirs.embedding, strict=True)) < 1e-7


def responses(client: OpenAI) -> None:
    with client.responses.stream(model="m", input="Hello", text_format=Weather) as live:
        first = live.get_final_response()
    assert isinstance(first.output_parsed, Weather)

    tool = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}
    request = {"model": "m", "tools": [tool], "previous_response_id": first.id}
    with client.responses.stream(**request, input="And now?", tool_choice="required") as live:
        second = live.get_final_response()
    [call] = second.output
    Weather.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    request |= {"previous_response_id": second.id, "max_output_tokens": 2}
    third = client.responses.create(**request, input=[result])
    assert third.usage.input_tokens_details.cached_tokens >= second.usage.input_tokens
    client.responses.delete(third.id)


def errors(client: OpenAI) -> None:
    try:
        client.chat.completions.create(model="m", messages=HELLO, extra_body={"best_of": 2})
    except openai.BadRequestError as error:
        assert (error.param, error.code) == ("best_of", "invalid_request")
    else:
        raise AssertionError("best_of=2 was accepted")


def connect(url: str, strict: bool = True) -> OpenAI:
    return OpenAI(
        base_url=url,
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=strict,
    )


def main() -> None:
    client = connect(json.load(sys.stdin)["url"] + "/v1")
    checks = [chat, tools, completions, embeddings, responses, errors]
    for check in checks:
        check(client)
    print(json.dumps([check.__name__ for check in checks]))


if __name__ == "__main__":
    main()
