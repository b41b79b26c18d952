"""Each agent's request as a plain chat.

This is written apart from the server's own reading of a request. If the server let something into a
prompt that does not belong there, the figures would count it as waste, not as a change.
"""

from ..process import Json


def text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def function(tool: Json, schema: str) -> Json:
    fields = {"name": tool["name"], "description": tool["description"], "parameters": tool[schema]}
    return {"type": "function", "function": fields}


def message(role: str, content: str | list[Json]) -> Json:
    return {"role": role, "content": text(content)}


def from_responses(request: Json) -> Json:
    tools = [member for tool in request["tools"] for member in tool.get("tools", [tool])]
    messages = [message("system", request["instructions"])] if "instructions" in request else []
    return {
        "messages": messages + [message(it["role"], it["content"]) for it in request["input"]],
        "tools": [function(tool, "parameters") for tool in tools if tool["type"] == "function"],
    }


def from_messages(request: Json) -> Json:
    system = [it for it in request["system"] if not it["text"].startswith("x-anthropic-billing")]
    messages = [message(it["role"], it["content"]) for it in request["messages"]]
    return {
        "messages": [message("system", system), *messages],
        "tools": [function(it, "input_schema") for it in request["tools"] if "input_schema" in it],
    }


def from_chat_completions(request: Json) -> Json:
    return {"messages": request["messages"], "tools": request["tools"]}
