//! `--hf-overrides`: the operator's changes to `config.json`.

use serde_json::{Map, Value};

const ROPE_SECTIONS: [&str; 2] = ["rope_scaling", "rope_parameters"];

/// As in vLLM, a field is replaced whole, but `text_config` is changed field by field, at any depth.
pub fn apply(config: &mut Map<String, Value>, overrides: &Map<String, Value>) {
    change(config, overrides, false);
}

fn change(config: &mut Map<String, Value>, overrides: &Map<String, Value>, merges_objects: bool) {
    drop_what_would_outrank(config, overrides, merges_objects);
    for (name, value) in overrides {
        match (config.get_mut(name), value) {
            (Some(Value::Object(inner)), Value::Object(changes)) if merges_objects || name == "text_config" => {
                change(inner, changes, true);
            }
            _ => _ = config.insert(name.clone(), value.clone()),
        }
    }
}

/// Some settings have two spellings. The file's must not hide an override that uses the other.
fn drop_what_would_outrank(config: &mut Map<String, Value>, overrides: &Map<String, Value>, merges_objects: bool) {
    if overrides.contains_key("torch_dtype") {
        config.remove("dtype");
    }
    let replaces_rope = ROPE_SECTIONS.iter().any(|name| overrides.contains_key(*name));
    for name in ROPE_SECTIONS {
        let Some(Value::Object(section)) = config.get_mut(name) else { continue };
        // The base stays as it is when only the scaling is replaced, so it moves out of the section.
        let mut base = None;
        if replaces_rope || overrides.contains_key("rope_theta") {
            base = section
                .get_mut("full_attention")
                .and_then(Value::as_object_mut)
                .and_then(|full| full.remove("rope_theta"));
            base = base.or(section.remove("rope_theta"));
        }
        config.extend(base.map(|base| ("rope_theta".to_owned(), base)));
        if replaces_rope && !(merges_objects && overrides.contains_key(name)) {
            config.remove(name);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_override_wins_in_either_spelling_and_keeps_the_rest() {
        let yarn = json!({"rope_type": "yarn", "factor": 4.0});
        let new_layout = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 7}});
        let old_layout = json!({"rope_theta": 7, "rope_scaling": {"rope_type": "linear", "factor": 2.0}});
        for (config, overrides, expected) in [
            (&new_layout, json!({"rope_scaling": yarn}), json!({"rope_theta": 7, "rope_scaling": yarn})),
            (&new_layout, json!({"rope_parameters": yarn}), json!({"rope_theta": 7, "rope_parameters": yarn})),
            (&old_layout, json!({"rope_parameters": yarn}), json!({"rope_theta": 7, "rope_parameters": yarn})),
            (
                &new_layout,
                json!({"rope_theta": 9}),
                json!({"rope_theta": 9, "rope_parameters": {"rope_type": "default"}}),
            ),
            (&json!({"dtype": "float16"}), json!({"torch_dtype": "float32"}), json!({"torch_dtype": "float32"})),
            (&json!({"a": {"b": 1}}), json!({"a": {"c": 2}}), json!({"a": {"c": 2}})),
            (
                &json!({"text_config": {"a": {"b": 1}, "d": 3}}),
                json!({"text_config": {"a": {"c": 2}}}),
                json!({"text_config": {"a": {"b": 1, "c": 2}, "d": 3}}),
            ),
        ] {
            let mut config = config.clone();
            apply(config.as_object_mut().unwrap(), overrides.as_object().unwrap());
            assert_eq!(config, expected, "{overrides}");
        }
    }
}
