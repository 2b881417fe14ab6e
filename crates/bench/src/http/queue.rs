//! The server's queue depth, from its `/metrics`.

use super::Client;

/// The gauge's names in several servers. Only the first one found is read, since a server may export aliases.
const GAUGES: [&str; 5] = [
    "paceline_requests_waiting",
    "vllm:num_requests_waiting",
    "sglang:num_queue_reqs",
    "llamacpp:requests_deferred",
    "tgi_queue_size",
];

pub async fn depth(client: &Client) -> Option<f64> {
    depth_in(&client.text(client.address.root("/metrics")).await.ok()?)
}

fn depth_in(metrics: &str) -> Option<f64> {
    let value = |line: &str, name: &str| {
        let rest = line.strip_prefix(name)?;
        let rest = if rest.starts_with('{') { rest.rsplit_once('}')?.1 } else { rest.strip_prefix(' ')? };
        rest.split_whitespace().next()?.parse::<f64>().ok().filter(|depth| depth.is_finite())
    };
    GAUGES.iter().find_map(|name| metrics.lines().filter_map(|line| value(line, name)).reduce(|sum, depth| sum + depth))
}

#[test]
fn series_of_one_gauge_add_up_and_aliases_do_not() {
    let vllm = "vllm:num_requests_waiting{model=\"a b}\"} 2 17\nvllm:num_requests_waiting{engine=\"1\"} 3.0\n";
    assert_eq!(depth_in(&format!("{vllm}vllm:num_requests_waiting_by_reason 9")), Some(5.0));
    assert_eq!(depth_in(&format!("{vllm}paceline_requests_waiting 5")), Some(5.0));
    assert_eq!(depth_in("other 1"), None);
}
