"""A controller that uses nothing but the client that openapi-python-client generates.

`snapserve_client` must be on the path. Each line of standard input is the address of a server that
has just started. To have that server killed, the controller prints a line.
"""

import importlib
import io
import pkgutil
from types import ModuleType
from typing import Any, TypeVar

import httpx
import snapserve_client
from snapserve_client import Client
from snapserve_client import models as m
from snapserve_client.api.conversations import get_v1_conversations_id_items, post_v1_conversations
from snapserve_client.api.generation import (
    get_v1_responses_id,
    post_generate,
    post_v1_chat_completions,
    post_v1_responses,
)
from snapserve_client.api.snapshots import (
    get_get_messages,
    get_list_conversations,
    post_delete_conversation,
    post_export_snapshot,
    post_fork_snapshot,
    post_import_snapshot,
    post_restore_snapshot,
    post_save_snapshot,
)
from snapserve_client.types import File

T = TypeVar("T")
STORY = "story"


class LosesReplies(httpx.HTTPTransport):
    """The server answers in full, and the caller never learns of it."""

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        reply = super().handle_request(request)
        reply.read()
        self.lost = reply.json()
        raise httpx.ReadError("the reply was lost")


class Controller:
    def __init__(self) -> None:
        self.connect()

    def connect(self) -> None:
        self.url = input()
        self.client = self.client_with(httpx.HTTPTransport())

    def client_with(self, transport: httpx.HTTPTransport) -> Client:
        options = {"transport": transport, "trust_env": False}
        return Client(self.url, raise_on_unexpected_status=True, httpx_args=options)

    def crash(self) -> None:
        print("kill", flush=True)
        self.connect()

    def call(self, route: ModuleType, expected: type[T], *args: str, **fields: object) -> T:
        reply = route.sync(*args, client=self.client, **fields)
        assert isinstance(reply, expected), reply
        return reply

    def chat(self, body: m.ChatRequest, **fields: str) -> m.ChatCompletion:
        return self.call(post_v1_chat_completions, m.ChatCompletion, body=body, **fields)

    def read(self, conversation: str = STORY, **selector: object) -> list[str]:
        reply = self.call(get_get_messages, m.Messages, conversation_id=conversation, **selector)
        return [message.content for message in reply.messages]


def user(text: str) -> list[m.ChatMessage]:
    return [m.ChatMessage(role=m.ChatRole.USER, content=text)]


def turn(text: str, **fields: object) -> m.ChatRequest:
    usual: dict[str, Any] = {"conversation_id": STORY, "history": m.HistoryMode.APPEND}
    return m.ChatRequest(messages=user(text), max_tokens=6, ignore_eos=True, **usual | fields)


def exchange(text: str, reply: m.ChatCompletion) -> list[str]:
    return [text, reply.choices[0].message.content]


def assert_resumed(reuse: m.Reuse, earlier: m.ChatCompletion) -> None:
    # A reply's last token is sampled, but not evaluated.
    assert reuse.reused_tokens >= earlier.usage.total_tokens - 1, (reuse, earlier.usage)


def story(it: Controller) -> None:
    # Chat, save, and fork.
    first = it.chat(turn("My name is Ada.", history=m.HistoryMode.FULL))
    opening = exchange("My name is Ada.", first)
    note = m.JsonObject.from_dict({"step": 1})
    save = m.SaveRequest(conversation_id=STORY, snapshot_id="introduced", metadata=note)
    saved = it.call(post_save_snapshot, m.Saved, body=save)
    assert (saved.state_id, saved.metadata) == (first.state_id, note)
    fork = m.ForkRequest(conversation_id=STORY, snapshot_id="introduced", to_branch_name="side")
    assert it.call(post_fork_snapshot, m.Forked, body=fork).metadata.state_id == saved.state_id

    # Continue both lines, with a crash between their turns.
    main = it.chat(turn("Go left."))
    side = it.chat(turn("Go right.", branch_name="side"))
    # Only a save promises that the computed state outlives a crash too.
    for line in [{"head": True}, {"state_id": side.state_id, "branch_name": "side"}]:
        it.call(post_save_snapshot, m.Saved, body=m.SaveRequest(conversation_id=STORY, **line))
    it.crash()
    main_2 = it.chat(turn("Left again."))
    side_2 = it.chat(turn("Right again.", branch_name="side"))
    keep = m.SaveRequest(conversation_id=STORY, state_id=side_2.state_id, branch_name="side")
    it.call(post_save_snapshot, m.Saved, body=keep)
    for later, earlier in [(main, first), (side, first), (main_2, main), (side_2, side)]:
        assert_resumed(later.reuse, earlier)
    left = opening + exchange("Go left.", main) + exchange("Left again.", main_2)
    right = opening + exchange("Go right.", side) + exchange("Right again.", side_2)
    assert (it.read(head=True), it.read(branch_name="side")) == (left, right)

    # Roll back.
    back = m.RestoreRequest(conversation_id=STORY, state_id=saved.state_id)
    assert it.call(post_restore_snapshot, m.Restored, body=back).state_id == saved.state_id
    assert it.read(head=True) == opening

    # Lose a reply, and ask a new process for it.
    network, stay = LosesReplies(), turn("Stay here.")
    it.client = it.client_with(network)
    try:
        it.chat(stay, idempotency_key="stay")
    except httpx.ReadError:
        it.crash()
    retried = it.chat(stay, idempotency_key="stay")
    assert retried.to_dict() == network.lost, (retried, network.lost)
    other = it.call(
        post_v1_chat_completions, m.OpenAiFailure, body=turn("Leave."), idempotency_key="stay"
    )
    assert other.error.code == "conflict"

    # Read: the turn was applied once, and the branch never moved.
    stayed = opening + exchange("Stay here.", retried)
    assert (it.read(head=True), it.read(branch_name="side")) == (stayed, right)
    assert it.read(snapshot_id="introduced") == opening

    # Export, import, and go on in the copy.
    exported = it.call(post_export_snapshot, File, body=m.ExportRequest(conversation_id=STORY))
    file = File(payload=io.BytesIO(exported.payload.read()))
    imported = it.call(post_import_snapshot, m.Imported, body=file, conversation_id="copy")
    assert {record.conversation_id for record in imported.snapshots} == {"copy"}
    assert (it.read("copy", head=True), it.read("copy", branch_name="side")) == (stayed, right)
    onward = m.RestoreRequest(
        conversation_id="copy",
        branch_name="side",
        create_new_request=True,
        messages=user("Where am I?"),
        max_new_tokens=4,
    )
    restored = it.call(post_restore_snapshot, m.Restored, body=onward)
    assert isinstance(restored.output_message, m.AssistantMessage)
    assert_resumed(restored.reuse, side_2)

    # Delete, for good.
    doomed = m.ConversationFields(conversation_id=STORY)
    assert it.call(post_delete_conversation, m.ConversationDeleted, body=doomed).deleted
    it.crash()
    assert it.call(get_get_messages, m.Failure, conversation_id=STORY).code == "not_found"
    kept = it.call(get_list_conversations, m.ConversationPage).conversations
    assert [conversation.conversation_id for conversation in kept] == ["copy"]
    assert it.read("copy", snapshot_id="introduced") == opening


def unions(it: Controller) -> None:
    """Where a field has several shapes, the client must still pick the right class."""
    part = m.ContentPart(type_="input_text", text="Hello")
    opening = m.OpenRequest(items=[m.InputItem(role=m.ChatRole.USER, content=[part])])
    own = it.call(post_v1_conversations, m.ConversationObject, body=opening).id
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    request = m.ResponseRequest(
        input_="What time is it?",
        conversation=m.ConversationRef(id=own),
        tools=[m.JsonObject.from_dict({"type": "function", "name": "now", "parameters": empty})],
        tool_choice=m.ChosenTool(type_="function", name="now"),
    )
    response = it.call(post_v1_responses, m.ResponseObject, body=request)
    assert it.call(get_v1_responses_id, m.ResponseObject, response.id).output == response.output
    call, asked, _ = it.call(get_v1_conversations_id_items, m.ItemPage, own).data
    assert isinstance(call, m.OutputItemFunctionCall) and call.call_id == response.output[0].call_id
    assert isinstance(asked.content[0], m.OutputPartInputText)

    short = m.SamplingParams(max_new_tokens=2, ignore_eos=True)
    batch = m.GenerateRequest(text=["One", "Two"], sampling_params=short)
    for generated in it.call(post_generate, list, body=batch):
        assert isinstance(generated.meta_info.finish_reason, m.FinishLength)


if __name__ == "__main__":
    for module in pkgutil.walk_packages(snapserve_client.__path__, "snapserve_client."):
        importlib.import_module(module.name)
    controller = Controller()
    story(controller)
    unions(controller)
