"""Requests of a given size."""

from ..process import Json
from .wire import head, post

MIB = 1 << 20
CHAT = "/v1/chat/completions"

Request = list[bytes]


def turns(count: int) -> list[Json]:
    roles = "user", "assistant"
    return [{"role": roles[(count - at - 1) % 2], "content": f"it is {at}"} for at in range(count)]


def chat(**fields: object) -> Request:
    return post(CHAT, {"messages": turns(1), "max_tokens": 1, "ignore_eos": True} | fields)


def message(**fields: object) -> Request:
    return post("/v1/messages", {"messages": turns(1), "max_tokens": 1} | fields)


def counted(**fields: object) -> Request:
    """A response that is only counted, so that no context bounds it."""
    return post("/v1/responses/input_tokens", {"input": "Hello"} | fields)


def results(count: int) -> list[Json]:
    """One message of Anthropic's, which is as many of ours."""
    blocks = [
        {"type": "tool_result", "tool_use_id": f"c{at}", "content": "ok"} for at in range(count)
    ]
    return [{"role": "user", "content": blocks}]


def namespace(count: int) -> list[Json]:
    return [{"type": "namespace", "name": "n", "tools": [it["function"] for it in tools(count)]}]


def conversation(**fields: object) -> Request:
    return post("/v1/conversations", fields)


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


def followed(schema: Json) -> Request:
    """A reply that stays under the schema for a while."""
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    return chat(response_format=shape, max_tokens=200, seed=1)


def unions(levels: int) -> Json:
    """At each level four choices, which differ only after the level below."""

    def level(number: int) -> Json:
        left = {"$ref": f"#/$defs/{number - 1}"} if number else {"type": "integer"}
        choices = [{"left": left, "op": {"const": sign}} for sign in "+-*/"]
        objects = [{"type": "object", "properties": it, "required": list(it)} for it in choices]
        return {"anyOf": objects}

    definitions = {str(number): level(number) for number in range(levels)}
    return {"$ref": f"#/$defs/{levels - 1}", "$defs": definitions}


def chain(levels: int) -> Request:
    """The root is one level, and each array that a reference leads to is two."""
    links: Json = {
        str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(levels // 2 - 1)
    }
    links[str(len(links))] = {"items": {}} if levels % 2 else {}
    return shaped({"$ref": "#/$defs/0", "$defs": links})


def overlapping(patterns: int) -> Json:
    """A string that may match any of them, so that their automata multiply."""
    conditions = [{"pattern": f"{chr(ord('a') + at)}.{{20}}$"} for at in range(patterns)]
    return {"type": "string", "anyOf": conditions}


def blank(size: int) -> Request:
    return [head("/list_conversations", size), *[b" " * MIB] * (size // MIB), b" " * (size % MIB)]


def overlong(messages: int) -> Request:
    """A chat to truncate, whose first call gets its result last. That is the costliest kind."""
    call = {"id": "late", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [*turns(1), {"role": "assistant", "tool_calls": [call]}]
    for at in range(messages // 2 - 2):
        history += [*turns(1), {"role": "tool", "tool_call_id": f"{at:0200}", "content": "ok"}]
    # Only what follows this result fits, so that the model has little to compute.
    history.append({"role": "tool", "tool_call_id": "late", "content": words(MIB)})
    return chat(messages=history + turns(1), truncation="auto")


def verbose(mebibytes: int) -> Request:
    """Replies that count for this much: 52 tokens with 100 alternatives are a mebibyte."""
    return chat(n=min(mebibytes, 128), max_tokens=52 * -(-mebibytes // 128), top_logprobs=100)


def endless(prompt_tokens: int = 1) -> Request:
    sampling = {"max_new_tokens": 30_000, "ignore_eos": True}
    prompt = [400] * prompt_tokens
    return post("/generate", {"input_ids": prompt, "sampling_params": sampling, "store": False})


def one_token() -> Request:
    return post("/generate", {"input_ids": [400], "sampling_params": {"max_new_tokens": 1}})
