"""Conversations for templates.py, as transformers takes them. A word that starts with `kw` must reach the prompt."""

import copy
import json
from typing import Any

Json = dict[str, Any]


def says(role: str, content: str, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def call(number: int, name: str, arguments: Any) -> Json:
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def calls(*made: Json, content: str = "", **more: Any) -> Json:
    return says("assistant", content, tool_calls=list(made), **more)


def result(number: int, content: str, **more: Any) -> Json:
    return says("tool", content, tool_call_id=f"call0000{number}", **more)


def tool(name: str, properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Does <{name}>'s work.", "parameters": parameters},
    }


def as_request(conversation: Json) -> Json:
    """The API has a call's arguments as text."""
    request = copy.deepcopy(conversation)
    for message in request["messages"]:
        for function in (made["function"] for made in message.get("tool_calls", [])):
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"])
    return request


TEXT = {"type": "string", "description": "Some text."}
TOOLS = [
    tool("water", {"bed": TEXT, "litres": {"type": "integer", "description": "How much."}}),
    tool("weed", {"bed": TEXT}),
]
ODD_TOOLS = [
    tool(
        "plan",
        {
            "items": {
                "type": "array",
                "items": {"type": "object", "properties": {"keys": TEXT}},
                "description": "É\n🦩",
            },
            "any": {"type": "array", "description": "No items."},
            "mode": {"type": "string", "enum": ["a", "it's"], "default": None, "description": "A choice."},
            "limit": {"type": ["number", "null"], "minimum": 1e-07, "default": 2.0, "description": "A number."},
            "type": {"anyOf": [TEXT, {"type": "null"}], "title": "Type", "nullable": True},
            "flag": {"type": "boolean", "default": False},
        },
    ),
    tool("rest", {}),
]
ODD_ARGUMENTS = {
    "items": [{"keys": 'kwodd "é"\n<b>'}],
    "limit": 1e-07,
    "flag": True,
    "mode": None,
    "any": [1, 2.0, "it's"],
}

RULES, MORE_RULES = says("system", "Be brief, kwrules."), says("system", "It rained, kwlate.")
ASK, ASK_AGAIN = says("user", "Water the kwleeks."), says("user", "And the kwbeans?")
REPLY, LAST_REPLY = says("assistant", "Gladly, kwreply."), says("assistant", "All kwdone.")
WATER, WEED = call(1, "water", {"bed": "kwseven", "litres": 12}), call(2, "weed", {"bed": "kweight"})
WATERED, WEEDED = result(1, "kwwatered"), result(2, '{"state": "kwweeded"}')
# Paceline gives a template both names, whichever it is sent.
THOUGHT = {"reasoning_content": "Let me see.\n", "reasoning": "Let me see.\n"}

CONVERSATIONS: dict[str, Json] = {
    "plain": {"messages": [ASK]},
    "system": {"messages": [RULES, ASK]},
    "turns": {"messages": [RULES, ASK, REPLY, ASK_AGAIN]},
    "unicode": {
        "messages": [says("system", " kwrules\r\n"), says("user", "\x1f\u00a0kwodd é🦩\u200b '\"<&>\\ {{ x }}\n\n")]
    },
    "empty texts": {"messages": [says("system", ""), ASK, says("assistant", ""), says("user", "")]},
    "no generation prompt": {"messages": [ASK, REPLY], "add_generation_prompt": False},
    "continued": {"messages": [RULES, ASK, says("assistant", "kwreply is ")], "continue_final_message": True},
    "thinking on": {
        "messages": [ASK],
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"},
    },
    "thinking off": {"messages": [RULES, ASK], "chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    "documents": {
        "messages": [ASK],
        "chat_template_kwargs": {"documents": [{"title": "A", "text": "B"}], "date_string": "1 May"},
    },
    "earlier thinking": {"messages": [ASK, REPLY | THOUGHT, ASK_AGAIN]},
    "thinking in the text": {"messages": [ASK, says("assistant", "<think>\nHm.\n</think>\n\nkwreply"), ASK_AGAIN]},
    "tools": {"messages": [ASK], "tools": TOOLS},
    "odd tools": {"messages": [RULES, ASK], "tools": ODD_TOOLS},
    "call": {"messages": [RULES, ASK, calls(WATER), WATERED], "tools": TOOLS},
    "call without tools": {"messages": [ASK, calls(WATER), WATERED | {"name": "water"}]},
    "odd call": {"messages": [ASK, calls(call(1, "plan", ODD_ARGUMENTS)), WATERED], "tools": ODD_TOOLS},
    "call with thinking": {"messages": [ASK, calls(WATER, **THOUGHT), WATERED], "tools": TOOLS},
    "call with text": {
        "messages": [ASK, calls(WATER, content="kwwait", **THOUGHT), WATERED, LAST_REPLY, ASK_AGAIN],
        "tools": TOOLS,
    },
    "parallel calls": {"messages": [ASK, calls(WATER, WEED), WATERED, WEEDED], "tools": TOOLS},
    "calls in a row": {
        "messages": [ASK, calls(WATER), WATERED, calls(WEED), WEEDED, LAST_REPLY, ASK_AGAIN],
        "tools": TOOLS,
    },
    "broken arguments": {
        "messages": [ASK, calls(call(1, "kwbroken", '{"bed": "se')), WATERED, ASK_AGAIN],
        "tools": TOOLS,
    },
    "user after a result": {"messages": [ASK, calls(WATER), WATERED, ASK_AGAIN], "tools": TOOLS},
    "system after a result": {"messages": [RULES, ASK, calls(WATER), WATERED, MORE_RULES], "tools": TOOLS},
    "result without a call": {"messages": [ASK, REPLY, WATERED], "tools": TOOLS},
    "two systems": {"messages": [RULES, MORE_RULES, ASK]},
    "late system": {"messages": [RULES, ASK, REPLY, MORE_RULES, ASK_AGAIN]},
    "only a system": {"messages": [RULES]},
    "two users": {"messages": [ASK, ASK_AGAIN]},
    "two assistants": {"messages": [ASK, REPLY, LAST_REPLY, ASK_AGAIN]},
    "assistant first": {"messages": [RULES, REPLY, ASK], "tools": TOOLS},
}
