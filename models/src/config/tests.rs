use serde_json::json;

use super::*;

fn parse(changes: Value) -> Result<ModelConfig> {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 10, "hidden_size": 16, "intermediate_size": 128,
        "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 100,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelConfig::parse(&config, None)
}

fn frequencies(changes: Value) -> Vec<f32> {
    parse(changes).unwrap().ropes[0].frequencies.clone()
}

#[test]
fn what_cannot_be_honoured_is_named() {
    for (changes, named) in [
        (json!({"architectures": ["MambaForCausalLM"]}), "MambaForCausalLM"),
        (json!({"model_type": "gpt2", "hidden_size": null}), "gpt2"),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "hqq"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (json!({"hidden_size": "64"}), "hidden_size"),
        (json!({"head_dim": 7}), "head_dim"),
        (json!({"rope_scaling": {"rope_type": "spiral"}}), "spiral"),
        (json!({"rope_parameters": {"type": "spiral"}}), "spiral"),
        (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}), "low_freq_factor"),
        (json!({"rope_theta": -1}), "rope_theta"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
    ] {
        let error = format!("{:#}", parse(changes).unwrap_err());
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn both_rope_layouts_give_the_base_and_the_scaling() {
    assert_eq!(frequencies(json!({})), [1.0, 0.01]);
    assert_eq!(frequencies(json!({"rope_theta": 100, "rope_scaling": null})), [1.0, 0.1]);
    assert_eq!(frequencies(json!({"rope_parameters": {"rope_type": "default", "rope_theta": 100}})), [1.0, 0.1]);
    assert_eq!(frequencies(json!({"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}})), [0.5, 0.05]);
    let mixed = json!({"rope_parameters": {"rope_theta": 100}, "rope_scaling": {"rope_type": "linear", "factor": 2}});
    assert_eq!(frequencies(mixed), [0.5, 0.05]);
}
