use serde_json::{Value, json};

use crate::trace::tests::OPTIONS;
use crate::trace::{Trace, TraceOptions};
use crate::workload::Prompt;

/// The messages and output length of each request of a row, if the server always replies `Reply`.
fn sent(trace: &Trace, row: usize) -> Vec<(Value, usize)> {
    let mut earlier = None;
    let mut requests = Vec::new();
    for request in trace.conversation(row) {
        let Prompt::Chat(mut chat) = request.prompt else { panic!("{:?}", request.prompt) };
        earlier.iter().for_each(|earlier| chat.follow(earlier, "Reply"));
        requests.push((chat.messages(), request.output_len));
        earlier = Some(chat);
    }
    requests
}

fn messages(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}

/// A trace of two such rows, once as a JSON list and once as JSON Lines.
fn in_both_forms(row: &Value) -> [Trace; 2] {
    let options = TraceOptions { output_len: None, ..OPTIONS };
    [format!("{:#}", json!([row, row])), format!("{row}\n{row}\n")]
        .map(|text| Trace::parse("set", &text, options).unwrap())
}

#[test]
fn every_spelling_of_a_recorded_conversation_sends_the_same_requests() {
    let turns = [("system", "Be brief."), ("user", "Leeks?"), ("assistant", "In spring."), ("user", "And\n\nbeans?")];
    let spelt = |role: &str, text: &str, turns: &[(&str, &str)]| -> Value {
        turns.iter().map(|(name, words)| json!({role: name, text: words})).collect()
    };
    let share_gpt = [("system", "Be brief."), ("human", "Leeks?"), ("gpt", "In spring."), ("human", "And\n\nbeans?")];
    let untidy = [
        ("System", "Be brief."),
        ("gpt", "Hello."),
        ("Human", "Leeks?"),
        ("chatgpt", "In spring."),
        ("human", "And"),
        ("bing", " "),
        ("user", "beans?"),
    ];
    let pairs = json!([{"human": "Leeks?", "assistant": "In spring."}, {"human": "And\n\nbeans?"}]);
    let mut in_parts = messages(&turns);
    in_parts[1]["content"] = json!([{"type": "text", "text": "Leeks?"}]);
    let rows = [
        json!({"id": "a", "conversations": spelt("from", "value", &share_gpt)}),
        json!({"conversations": spelt("from", "value", &untidy)}),
        json!({"messages": spelt("from", "value", &share_gpt)}),
        json!({"system": "Be brief.", "conversations": messages(&turns[1..])}),
        json!({"turn": 2, "conversation": in_parts}),
        json!({"system": "Be brief.", "conversation": pairs}),
    ];
    for trace in rows.iter().flat_map(in_both_forms) {
        assert_eq!(sent(&trace, 1), [(messages(&turns[..2]), 3), (messages(&turns), 64)]);
        assert!(trace.has_messages() && trace.notes[0] == "set has 4 requests in 2 conversations with no times");
    }
    let trace = Trace::parse("set", &rows[0].to_string(), OPTIONS).unwrap();
    assert_eq!(sent(&trace, 0)[0].1, 7);
}

#[test]
fn a_list_of_questions_gets_the_servers_replies_between_them() {
    let turns = [("user", "A"), ("assistant", "Reply"), ("user", "B"), ("assistant", "Reply"), ("user", "C")];
    let rows = [
        json!({"question_id": 1, "category": "garden", "turns": ["A", "B", "C"], "reference": ["x", "y", "z"]}),
        json!({"turns": [{"content": "A"}, {"content": "B"}, {"content": "C"}]}),
        json!({"prompt": ["A", "B", "C"]}),
    ];
    for trace in rows.iter().flat_map(in_both_forms) {
        assert_eq!(sent(&trace, 0), [1, 3, 5].map(|count| (messages(&turns[..count]), 64)));
        assert_eq!([1, 3, 4, 6, 7].map(|requests| trace.conversations_for(requests)), [1, 1, 2, 2, 3]);
    }
}

#[test]
fn conversations_that_cannot_be_sent_are_named() {
    let row = |from, value: Value| json!({"conversations": [{"from": from, "value": value}]});
    let mut rows = vec![row("human", json!("Hi")), row("narrator", json!("Hi")), row("human", json!([{"image": "x"}]))];
    rows.extend(vec![row("gpt", json!("Hi")); 25]);
    let trace = Trace::parse("set", &json!(rows).to_string(), OPTIONS).unwrap();
    assert_eq!((trace.requests(), trace.left_out.len()), (1, 3));
    assert!(trace.left_out[0].starts_with("left out item 2: the role \"narrator\""));
    assert_eq!(trace.left_out[1], "left out item 3: a turn has a part that is not text");
    assert!(trace.left_out[2].ends_with("item 23 and 5 more: it has no user turn"));
    assert!(trace.notes.ends_with(&trace.left_out));
}
