"""Samples a random model under many schemas, and has an independent validator judge each value.

Reads JSON from standard input: `url`, `seeds`, and `as`, which is "answer" for `response_format` or
"call" for the arguments of a forced call. Prints how many values were judged, and the schemas that
were refused.
"""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import sys
import urllib.error
import urllib.request
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import jsonschema_rs
import pydantic

SHORT = {"type": "string", "maxLength": 3}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FORMATS = (
    "date time date-time duration email hostname ipv4 ipv6 uri uri-reference json-pointer uuid"
)


def closed(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def left_and_op(depth: int) -> dict[str, Any]:
    """Unions whose choices differ only after the union that each begins with."""

    def level(n: int) -> dict[str, Any]:
        left = {"$ref": f"#/$defs/l{n - 1}"} if n else DIGIT
        return {"anyOf": [closed(left=left, op={"const": op}) for op in "+-*/"]}

    return {"$ref": f"#/$defs/l{depth - 1}", "$defs": {f"l{n}": level(n) for n in range(depth)}}


ENFORCED: list[dict[str, Any]] = [
    {"type": ["boolean", "null"]},
    {"const": {"a": [1, "é\n", None]}},
    {"enum": [1.5, "1.5", "true", None, [True]]},
    {"enum": ["a", "bb", 3], "minLength": 2, "type": "string"},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 2},
    {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 99},
    {"type": "number", "minimum": 0.25, "maximum": 0.5},
    {"type": "number", "exclusiveMinimum": -1, "exclusiveMaximum": 1, "multipleOf": 0.25},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": r'^[\w.-]\s\d{2}"\\/$|^é$'},
    {"type": "string", "pattern": "b\\d", "maxLength": 4},
    {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[.a]{3}$"},
    {"type": "string", "pattern": "^[0-9a-c]+$", "minLength": 3, "maxLength": 5},
    {"type": ["string", "integer"], "maxLength": 2, "pattern": "^[0-9x]+$", "minimum": 100},
    *({"type": "string", "format": name} for name in FORMATS.split()),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [DIGIT, SHORT], "items": False, "minItems": 1},
    {"type": "array", "items": DIGIT, "uniqueItems": True, "maxItems": 1},
    {"type": "object", "properties": {"a": DIGIT, "b": SHORT, "c": False}, "required": ["b"]},
    {"type": "object", "required": ["a"], "additionalProperties": DIGIT},
    {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": DIGIT},
    {"type": "object", "propertyNames": {"pattern": "^k[0-9]$"}, "additionalProperties": DIGIT},
    {"type": "object", "patternProperties": {"^n.$": DIGIT}, "additionalProperties": False},
    {"type": "object", "additionalProperties": DIGIT, "minProperties": 1, "maxProperties": 2},
    {"allOf": [closed(a=DIGIT), closed(b=SHORT)]},
    {"allOf": [DIGIT, {"minimum": 8}]},
    {"anyOf": [closed(a=DIGIT), closed(a=SHORT, b=DIGIT), {"not": {}}]},
    {"oneOf": [DIGIT, SHORT, closed(t={"const": 1}), closed(t={"const": 2})]},
    {"$ref": "#/$defs/a~1b", "maximum": 1, "$defs": {"a/b": DIGIT}},
    {"$ref": "#small", "$defs": {"a": {"$anchor": "small"} | DIGIT}},
    DIGIT | {"title": "T", "default": 1, "deprecated": True, "x-guidance": {"lenient": 1}},
    left_and_op(7),
]

ARRAY = {"type": "array", "items": DIGIT}
REFUSED: list[tuple[str, dict[str, Any]]] = [
    ("not", {"type": "integer", "not": {"const": 1}}),
    ("if", {"if": DIGIT, "then": {"const": 1}, "else": SHORT}),
    ("contains", ARRAY | {"contains": {"const": 1}, "minContains": 2, "maxContains": 3}),
    ("uniqueItems", ARRAY | {"uniqueItems": True}),
    ("unevaluatedItems", ARRAY | {"unevaluatedItems": False}),
    ("unevaluatedProperties", closed(a=DIGIT) | {"unevaluatedProperties": False}),
    ("dependentRequired", {"dependentRequired": {"a": ["b"]}}),
    ("dependentSchemas", {"dependentSchemas": {"a": closed(b=DIGIT)}}),
    ("dependencies", {"dependencies": {"a": ["b"]}}),
    ("$dynamicRef", {"$dynamicRef": "#a"}),
    ("$recursiveRef", {"$recursiveRef": "#"}),
    ("$ref", {"$ref": "other.json"}),
    ("oneOf", {"oneOf": [DIGIT, {"type": "number"}]}),
    ("propertyNames", {"propertyNames": {"maxLength": 2}}),
    ("minProperties", {"type": "object", "minProperties": 2}),
    ("format", {"type": "string", "format": "regex"}),
    ("pattern", {"type": "string", "pattern": r"(a)\1"}),
    ("const", {"const": 2**53 + 1}),
]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, pydantic.Field(ge=1, le=9)] = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Node(pydantic.BaseModel):
    colour: Colour
    next: "Node | None" = None


class Owner(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    nick: Annotated[str, pydantic.Field(max_length=4)] | None
    pair: tuple[bool, Literal["1", 2]]
    scores: dict[Colour, float]
    price: decimal.Decimal


class Event(pydantic.BaseModel):
    id: pydantic.UUID4
    other: uuid.UUID
    at: datetime.datetime
    lasts: datetime.timedelta
    address: ipaddress.IPv4Address
    site: pydantic.HttpUrl
    file: pathlib.Path
    secret: pydantic.SecretStr
    tags: list[str]


def libraries_schemas() -> list[dict[str, Any]]:
    zod = json.loads((pathlib.Path(__file__).parents[1] / "fixtures/zod-schemas.json").read_text())
    return [model.model_json_schema() for model in (Node, Owner, Event)] + list(zod.values())


def keywords(schema: object) -> set[str]:
    if isinstance(schema, dict):
        return set(schema).union(*map(keywords, schema.values()))
    return set().union(*map(keywords, schema)) if isinstance(schema, list) else set()


def post(url: str, body: dict[str, Any]) -> dict[str, Any]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return dict(json.load(opener.open(url, json.dumps(body).encode())))
    except urllib.error.HTTPError as error:
        assert error.code == 400, error.read()
        return dict(json.load(error))


def number(text: str) -> decimal.Decimal:
    """A random model writes exponents that no validator can compute with."""
    digits, _, exponent = text.lower().partition("e")
    return decimal.Decimal(f"{digits}e{max(-99, min(int(exponent or 0), 99))}")


def as_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema as a tool's one parameter."""
    own = {key: value for key, value in schema.items() if key != "$defs"}
    return closed(value=own) | {"$defs": schema.get("$defs", {})}


def main(url: str, seeds: int, is_call: bool) -> dict[str, Any]:
    drafts = jsonschema.Draft7Validator, jsonschema.Draft201909Validator
    known = set(jsonschema.Draft202012Validator.VALIDATORS).union(*(d.VALIDATORS for d in drafts))
    draft_7 = "http://json-schema.org/draft-07/schema#"
    old_tuple = {"type": "array", "items": [DIGIT], "additionalItems": SHORT, "maxItems": 2}
    untried = known - keywords([ENFORCED, old_tuple, [schema for _, schema in REFUSED]])
    assert not untried, untried

    def token(text: str) -> str:
        return str(post(f"{url}/tokenize", {"prompt": text})["tokens"][-1])

    # Left to itself, a random model seldom closes what it has opened.
    bias = {token(text): 5 for text in ('"', "'", "]", "}", "@")} | {token("</think>"): 5}

    def sample(schema: dict[str, Any], seed: int) -> dict[str, Any]:
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 600}
        request |= {"seed": seed, "temperature": 1, "logit_bias": bias}
        if is_call:
            tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
            switches = {"enable_thinking": False, "thinking": False}
            request |= {
                "tools": [tool],
                "tool_choice": "required",
                "chat_template_kwargs": switches,
            }
        else:
            request["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        return post(f"{url}/v1/chat/completions", request)

    wrap = as_arguments if is_call else dict
    for keyword, schema in REFUSED:
        assert f"`{keyword}`" in sample(wrap(schema), 0)["error"]["message"], keyword

    judged, refused, unfinished = 0, [], []
    own = [*map(wrap, ENFORCED), wrap(old_tuple) | {"$schema": draft_7}]
    for schema in own + libraries_schemas():
        validator = jsonschema_rs.validator_for(schema, validate_formats=True)
        replies = [sample(schema, seed) for seed in range(seeds)]
        if errors := [reply["error"]["message"] for reply in replies if "error" in reply]:
            refused.append(errors[0])
            continue
        choices = [reply["choices"][0] for reply in replies]
        finished = [choice["message"] for choice in choices if choice["finish_reason"] != "length"]
        for message in finished:
            assert not (is_call and message["content"]), (schema, message)
            text = (
                message["tool_calls"][0]["function"]["arguments"] if is_call else message["content"]
            )
            assert validator.is_valid(json.loads(text, parse_float=number)), (schema, text)
        judged += len(finished)
        if not finished:
            unfinished.append(schema)
    return {"judged": judged, "refused": refused, "unfinished": unfinished}


if __name__ == "__main__":
    settings = json.load(sys.stdin)
    json.dump(main(settings["url"], settings["seeds"], settings["as"] == "call"), sys.stdout)
