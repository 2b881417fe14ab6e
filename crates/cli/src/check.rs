//! `paceline check`: prints and saves what the kernels' check finds.

use std::fs::File;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use paceline_models::Processor;
use paceline_models::check::{self, Bound, Comparison, Decode, Speed, Timing};
use serde_json::{Value, json};

use crate::device::DeviceFlags;

const FORMAT_VERSION: u32 = 1;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    device: DeviceFlags,
    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(flags: &Flags) -> Result<()> {
    let processor = flags.device.open()?;
    let create =
        |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {} (--json)", path.display()));
    let (json_file, out) = (flags.json.as_ref().map(create).transpose()?, &mut stdout());

    writeln!(out, "{processor}, against the portable CPU kernels in float32\n")?;
    let comparisons = check::compare_all(&processor)?;
    print_comparisons(out, &comparisons)?;
    let speed = processor.gpu().map(|_| check::time(&processor)).transpose();
    if let Ok(Some(speed)) = &speed {
        print_speed(out, speed, processor.is_simulated())?;
    }
    if let Some(mut file) = json_file {
        let report = report(&processor, &comparisons, speed.as_ref().ok().and_then(Option::as_ref));
        writeln!(file, "{report:#}").context("cannot write the results (--json)")?;
    }
    let failed = comparisons.iter().filter(|comparison| !comparison.passed()).count();
    ensure!(failed == 0, "{failed} of {} cases differ from the CPU", comparisons.len());
    speed.map(drop).context("the kernels cannot be timed")
}

fn print_comparisons(out: &mut impl Write, comparisons: &[Comparison]) -> Result<()> {
    let mut sorted: Vec<&Comparison> = comparisons.iter().collect();
    sorted.sort_by_key(|comparison| comparison.kernel);
    for cases in sorted.chunk_by(|a, b| a.kernel == b.kernel) {
        let largest = cases.iter().map(|comparison| comparison.error).fold(0.0, f32::max);
        let verdict = if cases.iter().all(|comparison| comparison.passed()) { "ok" } else { "WRONG" };
        writeln!(out, "{:20} {verdict:5} {:4} cases, largest error {largest:.1e}", cases[0].kernel, cases.len())?;
        for Comparison { case, error, tolerance, .. } in cases.iter().filter(|comparison| !comparison.passed()) {
            writeln!(out, "    {case}: {error:.1e}, and {tolerance:.1e} is allowed")?;
        }
    }
    Ok(())
}

fn print_speed(out: &mut impl Write, speed: &Speed, simulated: bool) -> Result<()> {
    if simulated {
        writeln!(out, "\nThese times are a simulator's, on toy sizes. They say nothing about a GPU.")?;
    }
    let (gigabytes, teraflops) = (speed.bytes_per_second / 1e9, speed.flops_per_second / 1e12);
    writeln!(out, "\nMeasured limits: {gigabytes:.1} GB/s in a copy, {teraflops:.3} TFLOP/s in a bfloat16 matmul\n")?;
    for Timing { kernel, time, bound, share } in &speed.timings {
        writeln!(out, "{kernel:48} {time:>10.1?} {:5.1}% of the {} limit", share * 100.0, name(*bound))?;
    }
    writeln!(out, "\nOne user's decode on the 8B shape, from the sum of these kernels' times:\n")?;
    for Decode { weights, tokens_per_second, h100_target } in &speed.decode {
        let rate = if simulated { "not timed".into() } else { format!("{tokens_per_second:.0} tokens/s") };
        writeln!(out, "{weights:6} {rate}; the target on an H100 is {h100_target} tokens/s")?;
    }
    Ok(())
}

fn report(processor: &Processor, comparisons: &[Comparison], speed: Option<&Speed>) -> Value {
    let comparison = |comparison: &Comparison| {
        let Comparison { kernel, case, error, tolerance } = comparison;
        json!({"kernel": kernel, "case": case, "error": error, "tolerance": tolerance, "passed": comparison.passed()})
    };
    let timing = |Timing { kernel, time, bound, share }: &Timing| json!({"kernel": kernel, "seconds": time.as_secs_f64(), "bound": name(*bound), "share_of_limit": share});
    let decode = |Decode { weights, tokens_per_second, h100_target }: &Decode| json!({"weights": weights, "tokens_per_second": tokens_per_second, "h100_target": h100_target});
    json!({
        "format_version": FORMAT_VERSION,
        "paceline_version": env!("CARGO_PKG_VERSION"),
        "device": processor.to_string(),
        "simulated": processor.is_simulated(),
        "passed": comparisons.iter().all(Comparison::passed),
        "comparisons": comparisons.iter().map(comparison).collect::<Value>(),
        "bytes_per_second": speed.map(|speed| speed.bytes_per_second),
        "flops_per_second": speed.map(|speed| speed.flops_per_second),
        "timings": speed.iter().flat_map(|speed| &speed.timings).map(timing).collect::<Value>(),
        "decode": speed.iter().flat_map(|speed| &speed.decode).map(decode).collect::<Value>(),
    })
}

fn name(bound: Bound) -> &'static str {
    match bound {
        Bound::Bandwidth => "bandwidth",
        Bound::Arithmetic => "arithmetic",
    }
}
