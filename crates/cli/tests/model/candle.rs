//! Against an implementation that shares no kernel with ours.

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use paceline_core::{Sampling, TokenId};
use paceline_engine::Request;
use paceline_models::{Files, find_model};

use crate::{engine, gather, load, submit};

#[test]
fn smollm2_agrees_with_candle_transformers_llama_in_float32() {
    let folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", &Default::default(), Files::All).unwrap();
    let prompt: Vec<u32> = (0..70).map(|position| 500 + position * position % 97).collect();
    let sampling = Sampling { logprobs: Some(5), ..Sampling::greedy() };
    let request = Request { sampling, ..Request::greedy(&prompt.iter().copied().map(TokenId).collect::<Vec<_>>(), 8) };
    let ours = gather(submit(&engine(load(&folder, Some(DType::F32), 256), 32), &request, false)).tokens;
    assert_eq!(ours.len(), 8);

    let config: LlamaConfig = serde_json::from_slice(&std::fs::read(folder.join("config.json")).unwrap()).unwrap();
    let config = config.into_config(false);
    let bytes = std::fs::read(folder.join("model.safetensors")).unwrap();
    let llama =
        Llama::load(VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu).unwrap(), &config).unwrap();
    let mut cache = Cache::new(true, DType::F32, &config, &Device::Cpu).unwrap();
    let mut input = prompt;
    let mut position = 0;
    for sampled in ours {
        let logits =
            llama.forward(&Tensor::new(vec![input.clone()], &Device::Cpu).unwrap(), position, &mut cache).unwrap();
        let logprobs = candle_nn::ops::log_softmax(&logits.squeeze(0).unwrap(), 0).unwrap();
        assert_eq!(sampled.token.0, logprobs.argmax(0).unwrap().to_scalar::<u32>().unwrap());
        let logprobs: Vec<f32> = logprobs.to_vec1().unwrap();
        for (token, logprob) in sampled.scores.unwrap().top {
            assert!((logprob - logprobs[token.index()]).abs() < 1e-3, "{logprob} is not {}", logprobs[token.index()]);
        }
        position += std::mem::replace(&mut input, vec![sampled.token.0]).len();
    }
}
