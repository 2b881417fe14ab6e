//! Responses that later requests refer to.

use serde_json::{Value, json};

use crate::chat::{QWEN, server, with};

const RESPONSES: &str = "/v1/responses";

#[test]
fn a_conversation_goes_on_from_a_response_or_its_items() {
    let server = server(QWEN);
    server.say("<think>Hm</think>One");
    let first = server.post(RESPONSES, &json!({"instructions": "Once", "input": "a", "stream": true})).events();
    let first = &first.last().unwrap()["response"];
    server.say("Two");
    let second = server.post(RESPONSES, &json!({"previous_response_id": first["id"], "input": "b"})).json();
    assert_eq!([&second["store"], &second["previous_response_id"]], [&json!(true), &first["id"]]);
    assert_eq!(server.get(&format!("{RESPONSES}/{}", second["id"].as_str().unwrap())).json(), second);

    let path = format!("{RESPONSES}/{}", first["id"].as_str().unwrap());
    assert_eq!(server.send("DELETE", &path, &Value::Null).answer().json()["deleted"], true);
    assert_eq!(server.get(&path).status, 404);

    let expected = "user:a;assistant:<think>Hm</think>One;user:b;assistant:Two;user:c;assistant:";
    assert_eq!(server.prompt(RESPONSES, json!({"previous_response_id": second["id"], "input": "c"})), expected);
    let user = |text| json!({"role": "user", "content": text});
    let refer = |item: &Value| json!({"type": "item_reference", "id": item["id"]});
    let thought = refer(&first["output"][0]);
    let untyped = json!({"id": second["output"][0]["id"]});
    let input = [user("a"), thought, refer(&first["output"][1]), user("b"), untyped, user("c")];
    assert_eq!(server.prompt(RESPONSES, json!({"input": input})), expected);
}

#[test]
fn a_response_is_only_there_for_its_own_key_and_only_if_stored() {
    let server = server(QWEN);
    server.say("One");
    let post = |key, body: Value| server.send_as(key, "POST", RESPONSES, &with(json!({"input": "a"}), body)).answer();
    let statuses = |key, response: &Value| {
        let path = format!("{RESPONSES}/{}", response["id"].as_str().unwrap());
        let reference = json!([{"type": "item_reference", "id": response["output"][0]["id"]}]);
        [
            post(key, json!({"previous_response_id": response["id"]})).status,
            post(key, json!({"input": reference})).status,
            server.send_as(key, "GET", &path, &Value::Null).answer().status,
            server.send_as(key, "DELETE", &path, &Value::Null).answer().status,
        ]
    };
    let stored = post("own", json!({})).json();
    let unstored = post("own", json!({"store": false})).json();
    assert_eq!(unstored["store"], false);
    for (key, response) in [("other", &stored), ("", &stored), ("own", &unstored)] {
        assert_eq!(statuses(key, response), [400, 404, 404, 404]);
    }
    assert_eq!(statuses("own", &stored), [200; 4]);
}

#[test]
fn references_bring_in_no_more_than_a_body_could() {
    let server = server(QWEN);
    server.say(&"a".repeat(1000));
    let id = &server.post(RESPONSES, &json!({"input": "a"})).json()["output"][0]["id"];
    let refusal = server.post(RESPONSES, &json!({"input": vec![json!({"id": id}); 20_000]}));
    assert!(refusal.status == 400 && refusal.body.contains("16 MiB"), "{}", refusal.body);
}
