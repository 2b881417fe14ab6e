//! Asks a server about its model and version. The server need not have any of these routes.

use anyhow::{Result, bail};
use serde_json::Value;

use super::client::{Client, FailureKind};
use crate::subject::Subject;

pub struct Discovered {
    pub subject: Subject,
    /// Null unless the server is Paceline.
    pub stats: Value,
}

pub async fn discover(client: &Client, model: Option<&str>) -> Result<Discovered> {
    let optional = async |route| client.json(client.address.root(route), None).await.unwrap_or_default();
    let (models, stats, props, version) = tokio::join!(
        client.json(client.address.api("/models"), None),
        optional("/stats"),
        // `/props` is llama.cpp's route, and `/version` is vLLM's.
        optional("/props"),
        optional("/version"),
    );
    let models = match models {
        Err(failure) if failure.kind == FailureKind::Unreachable => bail!(failure),
        Err(failure) if model.is_none() => {
            bail!(
                "cannot read {}/models: {failure}. If the server has no such route, name a model with --model",
                client.address
            )
        }
        models => models.unwrap_or_default(),
    };
    let cards = models["data"].as_array().or(models.as_array()).map_or(&[][..], Vec::as_slice);
    let Some(model) = model.or_else(|| cards.first()?["id"].as_str()) else {
        bail!("{}/models lists no model; name one with --model", client.address);
    };
    let card = cards.iter().find(|card| card["id"] == model).unwrap_or(&Value::Null);
    let lengths = [
        &card["max_model_len"],
        &card["context_length"],
        &card["context_window"],
        &props["default_generation_settings"]["n_ctx"],
    ];

    let stats = if stats["server"]["version"].is_string() { stats } else { Value::Null };
    let mut subject = Subject::of_stats(&stats);
    subject.model = model.into();
    subject.context_len = lengths.iter().find_map(|length| length.as_u64()).filter(|&n| n > 0).map(|n| n as usize);
    let other = props["build_info"].as_str().map(|build| format!("llama.cpp {build}"));
    let other = other.or_else(|| {
        Some(format!("{} {}", card["owned_by"].as_str().unwrap_or("server"), version["version"].as_str()?))
    });
    subject.versions.server = subject.versions.server.or(other);
    subject.precision = subject.precision.or(props["model_ftype"].as_str().map(str::to_owned));
    Ok(Discovered { subject, stats })
}
