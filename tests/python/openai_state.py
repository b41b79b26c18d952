"""Drives OpenAI's state routes with the official client, which validates every reply strictly.

Reads `{"url": ..., "context": ...}` from standard input, and prints the names of the checks that
passed.
"""

import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

import openai
from openai import OpenAI
from openai_shapes import HELLO, Weather, connect

SETTINGS = json.load(sys.stdin)
SHORT = {"model": "m", "max_output_tokens": 4, "temperature": 0}
WEATHER = {
    "type": "function",
    "name": "weather",
    "parameters": Weather.model_json_schema(),
    "strict": True,
}


def said(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": text}


def texts(items: Iterable[Any]) -> list[str]:
    return [item.content[0].text for item in items]


def is_gone(call: Callable[..., object], *args: object, **kwargs: object) -> bool:
    try:
        call(*args, **kwargs)
    except openai.NotFoundError:
        return True
    return False


def retrieve(client: OpenAI) -> None:
    whole = client.responses.create(
        **SHORT, input="Hi", instructions="Be brief.", metadata={"a": "b"}
    )
    with client.responses.stream(
        model="m", input="Hi", tools=[WEATHER], tool_choice="required"
    ) as live:
        streamed = [event.response for event in live if event.type == "response.completed"]
    for sent in [whole, *streamed]:
        stored = client.responses.retrieve(sent.id)
        assert stored.id == sent.id and stored.usage == sent.usage, (stored, sent)
        assert [item.id for item in stored.output] == [item.id for item in sent.output]
    assert len(streamed) == 1 and client.responses.retrieve(whole.id) == whole

    client.responses.delete(whole.id)
    unstored = client.responses.create(**SHORT, input="Hi", store=False)
    assert is_gone(client.responses.retrieve, whole.id)
    assert is_gone(client.responses.retrieve, unstored.id)


def input_items(client: OpenAI) -> None:
    # Equal messages must still have ids of their own, or paging would never end.
    words = ["one", "same", "two", "same", "two"]
    roles = ["user", "assistant"] * 3
    response = client.responses.create(**SHORT, input=list(map(said, roles, words)))

    page = client.responses.input_items.list(response.id, limit=2, order="asc")
    assert page.has_more and texts(page.data) == words[:2]
    assert texts(page) == words
    assert texts(client.responses.input_items.list(response.id, limit=3)) == words[::-1]

    request = {"model": "m", "tools": [WEATHER]}
    asked = client.responses.create(**request, input="Weather?", tool_choice="required")
    result = {"type": "function_call_output", "call_id": asked.output[0].call_id, "output": "sun"}
    answered = client.responses.create(
        **request, input=[result], previous_response_id=asked.id, max_output_tokens=2
    )
    kinds = [item.type for item in client.responses.input_items.list(answered.id, order="asc")]
    assert kinds == ["message", "function_call", "function_call_output"], kinds


def item_reference(client: OpenAI) -> None:
    first = client.responses.create(**SHORT, input=HELLO)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    more = said("user", "And then?")

    referred = client.responses.create(**SHORT, input=[*HELLO, *references, more])
    chained = client.responses.create(**SHORT, input=[more], previous_response_id=first.id)

    assert referred.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    listed = [texts(client.responses.input_items.list(it.id)) for it in (referred, chained)]
    assert listed[0] == listed[1] == ["And then?", first.output_text, "Hello"], listed
    client.responses.delete(first.id)
    assert is_gone(client.responses.create, **SHORT, input=[*HELLO, *references, more])


def input_tokens(client: OpenAI) -> None:
    first = client.responses.create(**SHORT, input="Hello")
    conversation = client.conversations.create(items=[said("user", "My name is Ada.")])
    for fields in [
        {},
        {"instructions": "Be brief.", "tools": [WEATHER]},
        {"previous_response_id": first.id},
        {"conversation": conversation.id},
    ]:
        counted = client.responses.input_tokens.count(model="m", input="Count me", **fields)
        response = client.responses.create(**SHORT, input="Count me", **fields)
        assert counted.input_tokens == response.usage.input_tokens, (fields, counted, response)


def conversations(client: OpenAI) -> None:
    empty = client.conversations.create()
    assert list(client.conversations.items.list(empty.id)) == []
    made = client.conversations.create(items=HELLO, metadata={"topic": "old"})
    assert client.conversations.retrieve(made.id) == made

    updated = client.conversations.update(made.id, metadata={"topic": "new"})
    assert (updated.metadata, updated.created_at) == ({"topic": "new"}, made.created_at)
    assert client.conversations.retrieve(made.id) == updated

    for conversation in (empty, made):
        assert client.conversations.delete(conversation.id).deleted
        assert is_gone(client.conversations.retrieve, conversation.id)
        assert is_gone(client.conversations.items.list, conversation.id)
        assert is_gone(client.responses.create, **SHORT, input="Hi", conversation=conversation.id)


def conversation_items(client: OpenAI) -> None:
    items = client.conversations.items
    own = client.conversations.create(items=[said("system", "Be brief."), said("user", "one")]).id
    call = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c1", "output": "sun"}

    added = items.create(own, items=[said("assistant", "two"), call, result, said("user", "3")])

    everything = list(items.list(own, limit=2, order="asc"))
    assert len(everything) == 6 and everything[2:] == added.data, (everything, added)
    for item in everything:
        assert items.retrieve(item.id, conversation_id=own) == item
    unwanted = everything.pop(2)
    assert items.delete(unwanted.id, conversation_id=own).id == own
    assert list(items.list(own)) == everything[::-1]
    assert is_gone(items.retrieve, unwanted.id, conversation_id=own)

    for item in everything:
        items.delete(item.id, conversation_id=own)
    assert list(items.list(own)) == []
    client.responses.create(**SHORT, input="Afresh", conversation=own)


def equal_items(client: OpenAI) -> None:
    items = client.conversations.items
    words = ["yes", "a", "yes", "b", "yes", "c", "yes", "a"]
    own = client.conversations.create(items=[said("user", word) for word in words]).id
    response = client.responses.create(**SHORT, input="Well?", conversation=own)
    left = list(items.list(own, order="asc"))

    for position in (2, 0, 0, 1):
        gone = left.pop(position)
        items.delete(gone.id, conversation_id=own)
        assert is_gone(items.delete, gone.id, conversation_id=own), "a retry takes no equal"
        client.conversations.update(own, metadata={"left": str(len(left))})
        assert list(items.list(own, order="asc")) == left
        followed = client.responses.input_items.list(response.id, order="asc")
        assert [item.id for item in followed] == [item.id for item in left[:-1]]

    left += items.create(own, items=[said("user", "yes")]).data
    assert list(items.list(own, order="asc")) == left
    for item in left:
        items.delete(item.id, conversation_id=own)
    assert list(items.list(own)) == []


def conversation_field(client: OpenAI) -> None:
    items = client.conversations.items
    own = client.conversations.create().id
    first = client.responses.create(**SHORT, input="one", conversation=own, instructions="Brief.")
    events = client.responses.create(
        **SHORT, input="two", conversation={"id": own}, instructions="Brief.", stream=True
    )
    second = list(events)[-1].response

    assert first.conversation.id == client.responses.retrieve(second.id).conversation.id == own
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    history = ["one", first.output_text, "two", second.output_text]
    assert texts(items.list(own, order="asc")) == history

    # A reply's own id opens its item.
    assert texts([items.retrieve(first.output[0].id, conversation_id=own)]) == history[1:2]
    items.create(own, items=[said("user", "three")])
    third = client.responses.create(**SHORT, conversation=own)
    assert texts(items.list(own, order="asc")) == [*history, "three", third.output_text]

    client.conversations.delete(own)
    assert is_gone(client.responses.retrieve, first.id)

    # The field also takes a conversation that another route has made.
    began = client.responses.create(**SHORT, input="one", extra_body={"conversation_id": "named"})
    followed = client.responses.create(**SHORT, input="two", conversation="named")
    listed = client.responses.input_items.list(followed.id, order="asc")
    assert texts(listed) == ["one", began.output_text, "two"]


def truncation(client: OpenAI) -> None:
    turn = [said("user", "12345 " * 10), said("assistant", "Noted.")]
    long = [said("system", "Be brief."), *turn * (SETTINGS["context"] // 40), *HELLO]
    try:
        client.responses.create(**SHORT, input=long)
    except openai.BadRequestError as error:
        assert error.code == "context_length_exceeded", error
    else:
        raise AssertionError("the input fits the context")

    response = client.responses.create(**SHORT, input=long, truncation="auto")
    assert response.truncation == "auto" and response.truncated_messages > 0
    assert response.usage.total_tokens <= SETTINGS["context"]
    assert len(list(client.responses.input_items.list(response.id))) == len(long)
    counted = client.responses.input_tokens.count(model="m", input=long, truncation="auto")
    assert counted.input_tokens <= SETTINGS["context"]

    following = client.responses.create(
        **SHORT, input="More", previous_response_id=response.id, truncation="auto"
    )
    assert following.usage.input_tokens_details.cached_tokens >= response.usage.input_tokens
    chat = client.chat.completions.create(
        model="m", messages=long, max_tokens=4, extra_body={"truncation": "auto"}
    )
    assert chat.truncated_messages > 0


def choices(client: OpenAI) -> None:
    request = {"model": "m", "n": 3, "max_tokens": 8, "seed": 1, "temperature": 1}
    request |= {"extra_body": {"reuse": "off", "ignore_eos": True}}
    whole = client.chat.completions.create(**request, messages=HELLO)
    with client.chat.completions.stream(
        **request, messages=HELLO, stream_options={"include_usage": True}
    ) as live:
        for _ in live:
            pass
        streamed = live.current_completion_snapshot

    replies = [choice.message.content for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2] and len(set(replies)) == 3
    assert [choice.message.content for choice in streamed.choices] == replies
    assert [choice.finish_reason for choice in streamed.choices] == ["length"] * 3
    assert streamed.usage == whole.usage and whole.usage.completion_tokens == 3 * 8

    completed = client.completions.create(**request, prompt=["One two", "red"])
    assert [choice.index for choice in completed.choices] == list(range(6))


def main() -> None:
    client = connect(SETTINGS["url"] + "/v1")
    checks = [retrieve, input_items, item_reference, input_tokens, conversations]
    checks += [conversation_items, equal_items, conversation_field, truncation, choices]
    for check in checks:
        check(client)
    print(json.dumps([check.__name__ for check in checks]))


if __name__ == "__main__":
    main()
