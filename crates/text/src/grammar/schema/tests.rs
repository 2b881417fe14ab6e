//! Which values a rewritten schema keeps. That it lets in no others is also tried at random, in test_structured.py.

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::{Size, for_answer, for_arguments};

fn matcher(rewritten: Value) -> Result<Matcher, String> {
    let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    factory.quiet().limits_mut().max_items_in_row = 8200;
    let parser =
        factory.create_parser(TopLevelGrammar::from_json_schema(rewritten)).map_err(|error| error.to_string())?;
    Ok(Matcher::new(Ok(parser)))
}

fn answer(schema: Value) -> Result<Matcher, String> {
    matcher(for_answer(&schema, &mut Size::default())?)
}

fn arguments(schema: Value) -> Result<Matcher, String> {
    matcher(for_arguments(&schema, &mut Size::default())?)
}

#[track_caller]
fn check_texts(grammar: Result<Matcher, String>, kept: &[&str], left_out: &[&str]) {
    let grammar = grammar.unwrap();
    let takes = |text: &str| {
        let mut matcher = grammar.deep_clone();
        text.bytes().all(|byte| matcher.consume_token(byte.into()).is_ok()) && matcher.is_accepting().unwrap()
    };
    kept.iter().for_each(|text| assert!(takes(text), "{text} is left out"));
    left_out.iter().for_each(|text| assert!(!takes(text), "{text} is let in"));
}

#[track_caller]
fn check(schema: Value, kept: &[&str], left_out: &[&str]) {
    check_texts(answer(schema), kept, left_out);
}

#[track_caller]
fn check_pattern(pattern: &str, kept: &[&str], left_out: &[&str]) {
    let quoted = |texts: &[&str]| texts.iter().map(|text| json!(text).to_string()).collect::<Vec<_>>();
    let kept = quoted(kept);
    let left_out = quoted(left_out);
    let [kept, left_out] = [&kept, &left_out].map(|texts| texts.iter().map(String::as_str).collect::<Vec<_>>());
    check(json!({"type": "string", "pattern": pattern}), &kept, &left_out);
    check(json!({"type": "string", "not": {"pattern": pattern}}), &left_out, &kept);
}

#[track_caller]
fn check_refusal(schema: Value, named: &str) {
    let refusal = answer(schema).err().expect("it is accepted");
    assert!(refusal.contains(named), "{refusal}");
}

fn set_of(items: Value) -> Value {
    json!({"type": "array", "items": items, "uniqueItems": true})
}

#[test]
fn one_of_keeps_the_values_of_exactly_one_option() {
    check(json!({"type": "integer", "oneOf": [{"minimum": 1}, {"maximum": 5}]}), &["0", "6"], &["1", "5"]);
    let needs = |name| json!({"type": "object", "required": [name]});
    check(
        json!({"oneOf": [needs("a"), needs("b")]}),
        &[r#"{"a": 1}"#, r#"{"b": 1, "c": 1}"#],
        &[r#"{"a": 1, "b": 1}"#],
    );
    // A tag that has a default is not required, but only it tells these apart.
    let pet = |kind| json!({"type": "object", "properties": {"kind": {"const": kind}}});
    check(json!({"oneOf": [pet("cat"), pet("dog")]}), &[r#"{"kind": "cat"}"#, r#"{"kind": "dog"}"#], &["{}"]);
}

#[test]
fn a_long_tagged_union_is_accepted() {
    let option = |tag| json!({"type": "object", "properties": {"t": {"const": tag}}, "required": ["t"]});
    check(json!({"oneOf": Vec::from_iter((0..500).map(option))}), &[r#"{"t": 499}"#], &[r#"{"t": 500}"#]);
}

#[test]
fn conditions_and_dependencies_hold() {
    let schema = json!({
        "type": "object", "properties": {"by": {"enum": ["post", "mail"]}, "to": {"type": "string"}},
        "if": {"properties": {"by": {"const": "post"}}, "required": ["by"]},
        "then": {"properties": {"to": {"maxLength": 1}}},
        "dependentRequired": {"to": ["by"]},
    });
    let kept = ["{}", r#"{"by": "post", "to": "a"}"#, r#"{"by": "mail", "to": "ab"}"#];
    check(schema, &kept, &[r#"{"by": "post", "to": "ab"}"#, r#"{"to": "a"}"#]);
}

#[test]
fn not_rules_out_just_what_it_names() {
    check(json!({"not": {"enum": ["no", 0, null]}}), &[r#""n""#, r#""nor""#, "0.5", "[]"], &[r#""no""#, "0.0", "null"]);
    check(json!({"properties": {"a": {"not": {}}}, "additionalProperties": true}), &[r#"{"b": 1}"#], &[r#"{"a": 1}"#]);
    check(json!({"type": "integer", "minimum": 0, "maximum": 9, "not": {"multipleOf": 3}}), &["8"], &["0", "9"]);
}

#[test]
fn few_constants_make_every_set() {
    let days = set_of(json!({"enum": ["mon", "thu", "sat"]}));
    check(days, &["[]", r#"["sat", "mon", "thu"]"#], &[r#"["mon", "thu", "mon"]"#]);
    let months = set_of(json!({"type": "integer", "minimum": 1, "maximum": 12}));
    check(months, &["[12]", "[2, 3, 7, 11]", "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]"], &["[2, 3, 3]", "[2, 3, 2]"]);
}

#[test]
fn other_sets_take_one_item_from_each_group() {
    let kept = [r#"["leek", "corn", "dill", "pea", "apple"]"#, r#"["тыква", "боб"]"#];
    check(set_of(json!({"type": "string"})), &kept, &[r#"["leek", "corn", "leek"]"#]);
    check(set_of(json!({"type": "number"})), &["[400, 1.5, 27]"], &["[1, 1.0]", "[0, -0]", "[10, 1e1]"]);
    check(
        set_of(json!({"type": "string", "pattern": "^id_[0-9]$"})),
        &[r#"["id_2", "id_1"]"#],
        &[r#"["id_1", "id_1"]"#],
    );
    let record = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    check(set_of(record), &[r#"[{"n": 2}, {"n": 1}]"#], &[r#"[{"n": 1}, {"n": 1}]"#]);
}

#[test]
fn arrays_contain_and_tuples_end() {
    check(json!({"type": "array", "contains": {"const": 1}}), &["[1]", "[0, 0, 1, 0]"], &["[]", "[0]"]);
    let two = json!({"type": "array", "contains": {"const": 1}, "minContains": 2, "maxContains": 2});
    check(two, &["[0, 1, 1, 0]"], &["[1]", "[1, 1, 0, 1]"]);
    check(json!({"items": [{"const": 1}], "additionalItems": {"const": 2}}), &["[1, 2, 2]"], &["[2]", "[1, 1]"]);
    check(json!({"allOf": [{"prefixItems": [{}]}], "unevaluatedItems": false}), &["[1]"], &["[1, 1]"]);
}

#[test]
fn keys_follow_their_names_and_patterns() {
    let named = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}});
    check(named(json!({"enum": ["a", "b"]})), &[r#"{"b": null}"#], &[r#"{"c": null}"#, r#"{"a": 1}"#]);
    let short = json!({"pattern": "^[a-z]+$", "maxLength": 2});
    check(named(short), &[r#"{"ab": null}"#], &[r#"{"abc": null}"#, r#"{"A": null}"#]);
    check(named(json!({"format": "date"})), &[r#"{"2024-02-29": null}"#], &[r#"{"2023-02-29": null}"#]);
    let overlapping = json!({"patternProperties": {"^a": {"minimum": 1}, "b$": {"maximum": 2}}});
    check(overlapping, &[r#"{"ab": 2, "a": 3, "b": 0}"#], &[r#"{"ab": 3}"#, r#"{"ab": 0}"#]);
    let closed = json!({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": false});
    check(closed, &[r#"{"a": 1}"#], &[r#"{"b": 1}"#]);
}

#[test]
fn a_listed_key_cannot_come_again_with_escapes() {
    for (others, value) in [(json!(true), "null"), (json!({"type": "string"}), r#""x""#)] {
        let schema = json!({"properties": {"a": {"const": 1}}, "additionalProperties": others});
        let [other, escaped] = ["ab", r"\u0061"].map(|key| format!(r#"{{"a": 1, "{key}": {value}}}"#));
        check(schema, &[&other], &[&escaped]);
    }
}

#[test]
fn optional_properties_are_counted() {
    let schema = json!({"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2, "maxProperties": 2,
        "additionalProperties": true});
    let left_out = [r#"{"b": 1}"#, r#"{"a": 1, "b": 1, "c": 1}"#, r#"{"x": 1, "x": 1}"#];
    check(schema, &[r#"{"a": 1, "c": 1}"#, r#"{"b": 1, "x": 1}"#], &left_out);
}

#[test]
fn an_answer_has_only_listed_keys_if_it_lists_any() {
    check(json!({"properties": {"a": {}}}), &[r#"{"a": 1}"#], &[r#"{"a": 1, "b": 1}"#]);
    check(json!({"properties": {}}), &[r#"{"b": 1}"#], &[]);
}

#[test]
fn arguments_have_only_listed_keys_at_every_depth() {
    let bed = json!({"type": "object", "properties": {"crop": {}}});
    let open = json!({"type": "object", "properties": {"crop": {}}, "additionalProperties": true});
    let schema = json!({"$defs": {"bed": bed}, "properties": {
        "bed": bed, "beds": {"items": {"anyOf": [{"$ref": "#/$defs/bed"}]}}, "open": open, "map": {"type": "object"},
    }});
    let kept = [r#"{"bed": {"crop": 1}, "beds": [{"crop": 1}], "open": {"rows": 4}, "map": {"rows": 4}}"#];
    check_texts(arguments(schema), &kept, &[r#"{"rows": 4}"#, r#"{"bed": {"rows": 4}}"#, r#"{"beds": [{"rows": 4}]}"#]);
    let merged = json!({"allOf": [bed, {"properties": {"rows": {}}}]});
    check_texts(arguments(merged), &[r#"{"crop": 1, "rows": 4}"#], &[r#"{"other": 1}"#, "1"]);
    check_texts(arguments(Value::Null), &["{}"], &[r#"{"a": 1}"#]);
}

#[test]
fn numbers_keep_within_their_bounds() {
    check(json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}), &["0.1", "0.5"], &["0", "0.0"]);
    check(json!({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}), &["-0.1"], &["-0"]);
    check(json!({"type": "integer", "minimum": 1, "exclusiveMinimum": true}), &["2"], &["1"]);
    check(json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}), &["-5", "1700000000000000000"], &[]);
    check(json!({"type": "number", "minimum": -f64::MAX, "maximum": f64::MAX}), &["-1.5"], &["1e999"]);
    check(json!({"type": "integer", "allOf": [{"multipleOf": 1.5}, {"multipleOf": 2}]}), &["12"], &["3", "4"]);
}

#[test]
fn look_arounds_and_boundaries_hold() {
    check_pattern(r"^(?!\.)(?!.*\.\.)[a-z.]+@x$", &["a.b@x"], &[".a@x", "a..b@x"]);
    check_pattern(r"^(?=.*\d)(?=.*[A-Z]).{4,12}$", &["a1Bc"], &["a1bc", "1B"]);
    check_pattern(r"^(?!-)[a-z-]{1,9}(?<!-)$", &["a-b"], &["-a", "a-"]);
    check_pattern(r"^.+(?<!\.git)$", &["git"], &["a.git"]);
    check_pattern(r"^(?:(?!ab).)*$", &["", "ba"], &["cab"]);
    check_pattern(r"^P(?:\d+W|(?=\d)(?:\d+Y)?(?:\d+D)?)$", &["P1W", "P1Y2D"], &["P"]);
    check_pattern(r"\bto\b", &["go to bed", "to"], &["into"]);
}

#[test]
fn patterns_are_read_as_javascript_reads_them() {
    check_pattern(r"^[\w-.]+\/[^]$", &["a-.b/\n"], &["a,/b"]);
    check_pattern(r"^[[&&]{x}\<(?<stop>a)\uD83E\uDDA9$", &["[{x}<a🦩", "&{x}<a🦩"], &["a{x}<a🦩"]);
    check_pattern(r"(?i)^é[[:digit:]]$", &["É1"], &["e1"]);
    check_pattern(r"^.\s\S[^\s@][\s-x]$", &["a\téb-"], &["\r aa ", "a\u{85}aa ", "a \x1ca ", "a a\u{feff} ", "a a@ "]);
    check_pattern(r"(?s)^.[^\S\n]$", &["\r "], &["\r\n", "\ra"]);
}

#[test]
fn formats_hold_and_unknown_ones_are_notes() {
    check(json!({"type": "string", "format": "path"}), &[r#""any text""#], &[]);
    check(json!({"format": "time"}), &[r#""23:59:59Z""#], &[r#""12:00:60Z""#]);
    check(json!({"format": "email", "pattern": "org$"}), &[r#""a@b.org""#], &[r#""org""#]);
    check(json!({"format": "time", "pattern": r"^\d\d:\d\d$"}), &[r#""12:30""#], &[r#""12:30:00Z""#]);
}

#[test]
fn references_lead_anywhere_in_the_schema() {
    let one = |target: Value, reference| json!({"$id": "https://a.example/b/c", "$defs": {"a b/": target}, "$ref": reference});
    check(one(json!({"const": 1}), "#/$defs/a%20b~1"), &["1"], &["2"]);
    check(one(json!({"const": 1, "$anchor": "one"}), "#one"), &["1"], &["2"]);
    check(one(json!({"$id": "../d", "$ref": "#/$defs/e", "$defs": {"e": {"const": 1}}}), "/d"), &["1"], &["2"]);
    let list = json!({"type": "object", "properties": {"next": {"$ref": "#", "required": ["n"]}, "n": {"const": 1}}});
    check(list, &[r#"{"next": {"next": {"n": 1}, "n": 1}}"#], &[r#"{"next": {}}"#]);
}

#[test]
fn what_validators_disagree_on_is_left_out() {
    check(json!({"type": "integer", "nullable": true}), &["1"], &["null"]);
    check(json!({"not": {"type": "integer", "nullable": true}, "enum": [null, true]}), &["true"], &["null"]);
    let old = json!({"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {"n": {"maximum": 5}},
        "type": "integer", "not": {"$ref": "#/definitions/n", "minimum": 3}});
    check(old, &["6"], &["2"]);
}

#[test]
fn a_refusal_names_the_keyword_and_its_place() {
    let at_a = |schema| json!({"type": "object", "properties": {"a": schema}, "required": ["a"]});
    check_refusal(at_a(json!({"pattern": r"(a)\1"})), "`pattern` at #/properties/a cannot be enforced: backref");
    check_refusal(at_a(json!({"not": {"uniqueItems": true}})), "`uniqueItems` at #/properties/a/not cannot");
    check_refusal(at_a(json!({"minProperties": 2})), "`minProperties` at #/properties/a cannot");
    check_refusal(at_a(json!({"minLength": -1})), "`minLength` at #/properties/a must be");
    check_refusal(at_a(json!({"const": 9007199254740993u64})), "`const` at #/properties/a cannot");
    check_refusal(at_a(json!({"$ref": "other.json"})), "`$ref` at #/properties/a names \"other.json\"");
    check_refusal(at_a(json!({"enum": [1], "minimum": 2})), "#/properties/a, with its `enum`, `minimum`");
}

#[test]
fn rewriting_is_bounded() {
    check_refusal(json!({"$ref": "#"}), "too complex");
    let choice = |index| json!({"anyOf": [{"required": [format!("a{index}")]}, {"required": [format!("b{index}")]}]});
    check_refusal(json!({"allOf": Vec::from_iter((0..40).map(choice))}), "`anyOf` at #/allOf/");
    check_refusal(json!({"not": {"pattern": "a.{30}$"}}), "`pattern` at #/not cannot be enforced");
    let twice = |index| json!({"allOf": vec![json!({"$ref": format!("#/x/{}", index + 1)}); 2]});
    let levels = Vec::from_iter((0..60).map(twice).chain([json!({})]));
    check_refusal(json!({"$ref": "#/x/0", "x": levels}), "steps");
}
