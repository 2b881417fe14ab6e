//! The flags that say how long `/v1/responses` remembers.

use std::time::Duration;

use clap::Args;
use paceline_server::StoreLimits;

use crate::parsers::{gibibytes, time};

#[derive(Args)]
#[command(next_help_heading = "Stored responses")]
pub struct StoreFlags {
    /// Keep no responses in memory, so that previous_response_id and item references are refused
    #[arg(long)]
    no_response_store: bool,
    /// GiB of memory for the responses of all keys [default: 0.25]
    #[arg(long = "response-store-gb", value_parser = gibibytes, value_name = "N")]
    response_store_bytes: Option<u64>,
    /// How long a response is kept [default: 1h]
    #[arg(long, value_parser = time, value_name = "TIME")]
    response_store_time: Option<Duration>,
}

impl StoreFlags {
    pub fn limits(&self) -> StoreLimits {
        let usual = StoreLimits::default();
        let bytes = self.response_store_bytes.map_or(usual.bytes, |bytes| bytes as usize);
        StoreLimits {
            bytes: if self.no_response_store { 0 } else { bytes },
            age: self.response_store_time.unwrap_or(usual.age),
        }
    }
}
