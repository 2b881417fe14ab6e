use paceline_core::{Delta, Part};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::ToolFormat::{Hermes, Llama, MistralList};
use super::{CallParser, CallRules, Tool, ToolFormat};
use crate::marker::cut;

fn parse<'a>(format: ToolFormat, pieces: impl IntoIterator<Item = &'a str>, by_model: bool) -> Vec<Part> {
    let tools = ["f", "g"].map(|name| Tool { name: name.into(), parameters: Value::Null }).into();
    let (mut parser, mut delta) = (CallParser::new(&CallRules { format, tools, several: true }), Delta::default());
    pieces.into_iter().for_each(|piece| parser.push(piece, &mut delta));
    parser.finish(by_model, &mut delta);
    delta.parts
}

/// Calls are shown as `name(arguments)`, and `|` stands between parts.
#[track_caller]
fn check(format: ToolFormat, text: &str, expected: &str) {
    let show = |part: Part| match part {
        Part::Call { name, arguments } => format!("{name}({arguments})"),
        Part::Text(text) | Part::Reasoning(text) => text,
    };
    assert_eq!(parse(format, [text], true).into_iter().map(show).collect::<Vec<_>>().join("|"), expected);
}

#[test]
fn calls_are_found_in_each_format() {
    let call = r#"{"name": "f", "arguments": {"a":"</tool_call>\"}"}}"#;
    let found = r#"f({"a":"</tool_call>\"}"})"#;
    check(
        Hermes,
        &format!("Wait.\n<tool_call>\n{call}\n</tool_call>\n<tool_call>{call}"),
        &format!("Wait.|{found}|{found}"),
    );
    check(Hermes, &format!("<tool_call>[{call}, {call}]</tool_call>\n"), &format!("{found}|{found}"));
    check(Hermes, r#"<tool_call>{"name": "g"}</tool_call> Done."#, "g({})| Done.");
    check(Hermes, r#"<tool_call>{"arguments": "{\"a\": 1e999}", "name": "g"}</tool_call>"#, r#"g({"a": 1e999})"#);
    check(
        Hermes,
        r#"<tool_call>{"name" </tool_call><tool_call>{"name":"g"}"#,
        r#"<tool_call>{"name" </tool_call>|g({})"#,
    );
    check(Llama, &format!(r#" {{"name": "g", "parameters": {{}}}}; {call}"#), &format!("g({{}})|{found}"));
    check(Llama, &format!("Wait. <|python_tag|>{call}"), &format!("Wait.|{found}"));
    check(
        MistralList,
        &format!(r#"[TOOL_CALLS] [{call}, {{"name": "g", "id": "abcdefghi"}}]"#),
        &format!("{found}|g({{}})"),
    );
    check(
        MistralList,
        r#"Hm[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}"#,
        r#"Hm|f({"a": 1})|g({})"#,
    );
}

#[test]
fn what_is_no_call_stays_text() {
    for (format, text) in [
        (Hermes, r#" <tool_call>{"name": "unknown", "arguments": {}}</tool_call> "#),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": [1]}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": 1,}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f"} or so</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": "#),
        (Llama, r#"{"name": "f"}"#),
        (Llama, r#"Like {"name": "f", "parameters": {}}"#),
        (Llama, "<|python_tag|>search.call(query=\"x\")"),
        (MistralList, "[TOOL_CALLS]f[ARGS]{'a': 1}"),
    ] {
        check(format, text, text);
    }
    let cut_off = "<tool_call>{\"name\": \"f\"}\n</tool";
    assert_eq!(parse(Hermes, [cut_off], false), [Part::Text(cut_off.into())]);
}

/// A parser that read what it holds again for each piece would take hours here.
#[test]
fn long_replies_take_linear_time() {
    for format in [Hermes, Llama, MistralList] {
        for (start, repeated) in [("{\"a\": \"", "x"), ("", "{"), ("", " "), ("", format.opener())] {
            let text = format!("{}{start}{}", format.opener(), repeated.repeat(200_000 / repeated.len()));
            assert_eq!(parse(format, cut(&text, &[2]), true), [Part::Text(text.clone())]);
        }
    }
}

/// `Z` and `é` are never part of the markup.
const WORDS: &[&str] = &[
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "f[ARGS]",
    "<",
    "</tool",
    "[",
    "]",
    "{",
    "}",
    "\"",
    "\\",
    ",",
    ";",
    " ",
    "\n",
    "Z",
    "é",
    r#"{"name": "f", "arguments": {"Z": "é"}}"#,
    r#"{"name": "g", "parameters": "#,
    r#"{"Z": 1}"#,
    r#"<tool_call>{"name": "f", "arguments": {"Z": []}}"#,
    r#"[TOOL_CALLS][{"name": "g"}"#,
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 3000, ..Default::default() })]

    #[test]
    fn any_cut_gives_the_same_parts_and_nothing_is_lost(
        words in prop::collection::vec(prop::sample::select(WORDS), 0..10),
        format in prop::sample::select(&[Hermes, Llama, MistralList][..]),
        cuts in prop::collection::vec(1..12usize, 1..6),
        by_model: bool,
    ) {
        let text = words.concat();
        let whole = Delta { parts: parse(format, [&*text], by_model), ..Delta::default() };
        prop_assert_eq!(&parse(format, cut(&text, &cuts), by_model), &whole.parts);
        if whole.calls().next().is_none() {
            prop_assert_eq!(&whole.text(), &text);
        }
        let kept = whole.text() + &whole.calls().map(|(_, arguments)| arguments).collect::<String>();
        prop_assert_eq!(kept.matches(['Z', 'é']).count(), text.matches(['Z', 'é']).count());
    }
}
