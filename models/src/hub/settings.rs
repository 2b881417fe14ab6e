//! The variables that Hugging Face's own tools read.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

const USUAL_HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// A mirror may fetch a file before it answers.
const USUAL_REPEATED_HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const USUAL_READ_TIMEOUT: Duration = Duration::from_secs(30);

/// The name of the variable that forbids the network, if one does.
pub fn offline() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_on(name))
}

pub fn may_use_xet() -> bool {
    !is_on("HF_HUB_DISABLE_XET")
}

pub fn head_timeout(is_retry: bool) -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(if is_retry { USUAL_REPEATED_HEAD_TIMEOUT } else { USUAL_HEAD_TIMEOUT })
}

/// How long a download may be silent.
pub fn read_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(USUAL_READ_TIMEOUT)
}

/// From a variable, or from `hf auth login`.
pub fn token() -> Option<String> {
    let file = env::var_os("HF_TOKEN_PATH").map_or_else(|| hf_hub::hf_home().join("token"), PathBuf::from);
    let sources = [env::var("HF_TOKEN").ok(), env::var("HUGGING_FACE_HUB_TOKEN").ok(), fs::read_to_string(file).ok()];
    let token = sources.into_iter().flatten().map(|token| token.trim().to_owned()).find(|token| !token.is_empty());
    token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

fn is_on(name: &str) -> bool {
    env::var(name).is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"))
}

fn seconds(name: &str) -> Option<Duration> {
    let seconds = env::var(name).ok()?.trim().parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok().filter(|time| !time.is_zero())
}
