//! Strict tools under `auto`: the text is free, and the calls are not.

use serde_json::{Value, json};

use crate::chat::{LLAMA, MISTRAL, MISTRAL_NAMED, QWEN, QWEN_XML, servers, tools, with};

fn offer(more: Value) -> Value {
    let mut tools = tools();
    tools[0]["function"]["strict"] = true.into();
    with(json!({"tools": tools}), more)
}

#[test]
fn a_wrong_argument_of_a_strict_tool_cannot_be_written() {
    for (template, call) in [
        (QWEN, "Wait. <tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 7}}\n</tool_call>"),
        (QWEN_XML, "Wait. <tool_call>\n<function=f>\n<parameter=a>\n7\n</parameter>\n</function>\n</tool_call>"),
        (QWEN_XML, "Wait. <function=f>\n<parameter=a>\n7\n</parameter>\n</function>\n</tool_call>"),
        (LLAMA, r#"Wait. <|python_tag|>{"name": "f", "parameters": {"a": 7}}"#),
        (MISTRAL, r#"Wait. [TOOL_CALLS][{"name": "f", "arguments": {"a": 7}}]"#),
        (MISTRAL_NAMED, r#"Wait. [TOOL_CALLS]f[ARGS]{"a": 7}"#),
    ] {
        for server in servers(template) {
            server.check(call, offer(json!({})), r#"|Wait.|f{"a": 1}|tool_calls"#);
            server.check(call, json!({"tools": tools()}), r#"|Wait.|f{"a": 7}|tool_calls"#);
        }
    }
}

#[test]
fn other_tools_stay_free_and_stop_strings_apply_only_to_the_text() {
    let hermes = "<tool_call>\n{\"name\": \"g\", \"arguments\": {\"b\": \"END\"}}\n</tool_call>";
    let xml = "<tool_call>\n<function=g>\n<parameter=b>\nEND\n</parameter>\n</function>\n</tool_call>";
    for (template, call) in [(QWEN, hermes), (QWEN_XML, xml)] {
        for server in servers(template) {
            let script = format!("{call}Done.END More.");
            server.check(&script, offer(json!({"stop": "END"})), r#"|Done.|g{"b": "END"}|tool_calls"#);
        }
    }
    for server in servers(QWEN) {
        server.check("<think>Hm</think>\n\nNo call.", offer(json!({})), "Hm|No call.||stop");
    }
}

#[test]
fn xml_strings_stay_bare_where_a_grammar_can_check_them() {
    let nullable = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let properties = json!({
        "text": {"type": "string", "maxLength": 9}, "crop": {"$ref": "#/$defs/crop"}, "left_out": {"type": "integer"},
        "note": nullable, "day": {"type": "string", "format": "date"},
        "crops": {"type": "array", "items": {"$ref": "#/$defs/crop"}},
    });
    let listed = json!({"type": "object", "properties": properties, "$defs": {"crop": {"enum": ["leek", "7"]}}});
    let values =
        [("text", "\"a\"\n<b>"), ("crop", "7"), ("note", "None"), ("day", "\"2026-01-31\""), ("crops", "[\"leek\"]")];
    let parameters = values.map(|(key, text)| format!("<parameter={key}>\n{text}\n</parameter>\n")).concat();
    let arguments = r#"{"text": "\"a\"\n<b>", "crop": "7", "note": null, "day": "2026-01-31", "crops": ["leek"]}"#;
    let free_form = json!({"type": "object", "additionalProperties": {"type": "integer"}});
    for server in servers(QWEN_XML) {
        for (schema, inside, arguments) in
            [(&listed, &*parameters, arguments), (&free_form, "{\"a\": 1}\n", "{\"a\": 1}")]
        {
            let tools = json!([{"function": {"name": "f", "parameters": schema, "strict": true}}]);
            let script = format!("<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>");
            server.check(&script, json!({"tools": tools}), &format!("||f{arguments}|tool_calls"));
        }
    }
}
