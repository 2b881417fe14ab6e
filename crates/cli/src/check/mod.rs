//! `paceline check`: prints and saves what the kernels' check finds.

mod backends;

use std::fs::File;
use std::io::{Seek, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use paceline_models::check::{
    self, AllReduceTime, Bound, CausalAttention, CollectiveResults, Comparison, Decode, Speed, Timing,
};
use paceline_models::tune::{TuneOptions, typical_workloads};
use paceline_models::{Backends, Processor};
use serde_json::{Value, json};

use self::backends::Findings;
use crate::device::DeviceFlags;

const FORMAT_VERSION: u32 = 1;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    pub device: DeviceFlags,
    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Only check and time a GPU's candidates, as a server's first start does
    #[arg(long)]
    backends_only: bool,
    /// Reuse the candidates' results that an earlier check or start has cached
    #[arg(long)]
    cached_backends: bool,
}

pub fn run(flags: &Flags) -> Result<()> {
    let (processor, other_gpus) = flags.device.open()?;
    ensure!(!flags.backends_only || processor.gpu().is_some(), "--backends-only needs a GPU: a CPU has no candidates");
    let given = flags.device.backends.options(&processor)?;
    let options = TuneOptions { retune: given.retune || !flags.cached_backends, has_time_limit: false, ..given };
    let mut check = Check::new(&processor, &other_gpus, flags.json.as_deref())?;
    let outcome = check.run(&options, flags.backends_only);
    check.save(outcome.is_ok())?;
    outcome
}

/// A check, as far as it has got. Its report is saved after each part, so one that is killed leaves what it found.
struct Check<'a> {
    processor: &'a Processor,
    other_gpus: &'a [Processor],
    all_reduce: Vec<AllReduceTime>,
    json: Option<File>,
    findings: Findings,
    comparisons: Vec<Comparison>,
    speed: Option<Speed>,
}

impl<'a> Check<'a> {
    fn new(processor: &'a Processor, other_gpus: &'a [Processor], json: Option<&Path>) -> Result<Self> {
        let create =
            |path: &Path| File::create(path).with_context(|| format!("cannot write {} (--json)", path.display()));
        let json = json.map(create).transpose()?;
        Ok(Self {
            processor,
            other_gpus,
            all_reduce: Vec::new(),
            json,
            findings: Findings::default(),
            comparisons: Vec::new(),
            speed: None,
        })
    }

    fn run(&mut self, options: &TuneOptions, backends_only: bool) -> Result<()> {
        let processor = self.processor;
        let out = &mut stdout();
        writeln!(out, "{processor}, against the portable CPU kernels in float32\n")?;
        if processor.is_simulated() {
            writeln!(out, "All times are a simulator's, on toy sizes. They say nothing about a GPU.\n")?;
        }
        if !self.other_gpus.is_empty() {
            self.check_collectives(out)?;
        }
        for workload in typical_workloads().iter().filter(|_| processor.gpu().is_some()) {
            self.findings.add(out, processor, workload, options)?;
            self.save_progress()?;
        }
        // The rest runs in this process, so it avoids the candidates that have failed.
        let mut outcome = Ok(());
        if !backends_only && !self.findings.plain_hangs() {
            outcome = self.compare_and_time(out, &self.findings.backends(options));
        }
        outcome.and(self.findings.ensure_all_passed())
    }

    fn check_collectives(&mut self, out: &mut impl Write) -> Result<()> {
        let gpus = [std::slice::from_ref(self.processor), self.other_gpus].concat();
        let CollectiveResults { comparisons, times } = check::collectives(&gpus)?;
        writeln!(out, "Collectives among {} GPUs:", gpus.len())?;
        print_comparisons(out, &comparisons)?;
        for AllReduceTime { bytes, time } in &times {
            writeln!(out, "an all-reduce of {bytes:>9} bytes {time:>10.1?}")?;
        }
        writeln!(out)?;
        (self.comparisons, self.all_reduce) = (comparisons, times);
        ensure!(self.comparisons.iter().all(Comparison::passed), "the GPUs' collectives give wrong results");
        self.save_progress()
    }

    fn compare_and_time(&mut self, out: &mut impl Write, backends: &Backends) -> Result<()> {
        let comparisons = check::compare_all(self.processor, backends)?;
        print_comparisons(out, &comparisons)?;
        self.comparisons.extend(comparisons);
        self.save_progress()?;
        let speed = self.processor.gpu().map(|_| check::time(self.processor, backends)).transpose();
        if let Ok(Some(speed)) = &speed {
            print_speed(out, speed, self.processor.is_simulated())?;
            self.speed = Some(speed.clone());
        }
        let failed = self.comparisons.iter().filter(|comparison| !comparison.passed()).count();
        ensure!(failed == 0, "{failed} of {} cases differ from the CPU", self.comparisons.len());
        speed.map(drop).context("the kernels cannot be timed")
    }

    /// A pipe cannot be rewritten, so it gets only the final report.
    fn save_progress(&self) -> Result<()> {
        if self.json.as_ref().is_some_and(is_regular) { self.save(false) } else { Ok(()) }
    }

    fn save(&self, passed: bool) -> Result<()> {
        let Some(mut file) = self.json.as_ref() else { return Ok(()) };
        let text = format!("{:#}\n", report(self, passed));
        let mut write = || {
            if is_regular(file) {
                file.set_len(0)?;
                file.rewind()?;
            }
            file.write_all(text.as_bytes())
        };
        write().context("cannot write the results (--json)")
    }
}

fn is_regular(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.is_file())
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
    let gigabytes = speed.bytes_per_second / 1e9;
    let teraflops = speed.flops_per_second / 1e12;
    writeln!(out, "\nMeasured limits: {gigabytes:.1} GB/s in a copy, {teraflops:.3} TFLOP/s in a bfloat16 matmul\n")?;
    for Timing { kernel, time, bound, share } in &speed.timings {
        writeln!(out, "{kernel:48} {time:>10.1?} {:5.1}% of the {} limit", share * 100.0, name(*bound))?;
    }
    writeln!(out, "\nOne user's decode on the 8B shape, from the sum of these kernels' times:\n")?;
    for Decode { weights, tokens_per_second, h100_target } in &speed.decode {
        let rate = if simulated { "not timed".into() } else { format!("{tokens_per_second:.0} tokens/s") };
        writeln!(out, "{weights:6} {rate}; the target on an H100 is {h100_target} tokens/s")?;
    }
    let CausalAttention { tokens, flops_per_second, h100_target } = speed.causal_attention;
    let rate = if simulated { "not timed".into() } else { format!("{:.0} TFLOP/s", flops_per_second / 1e12) };
    let target = h100_target / 1e12;
    writeln!(out, "\nCausal attention over {tokens} tokens: {rate}; the target on an H100 is {target} TFLOP/s")?;
    Ok(())
}

fn report(
    Check { processor, other_gpus, all_reduce, findings, comparisons, speed, .. }: &Check,
    passed: bool,
) -> Value {
    let speed = speed.as_ref();
    let comparison = |comparison: &Comparison| {
        let Comparison { kernel, case, error, tolerance } = comparison;
        json!({"kernel": kernel, "case": case, "error": error, "tolerance": tolerance, "passed": comparison.passed()})
    };
    let timing = |Timing { kernel, time, bound, share }: &Timing| json!({"kernel": kernel, "seconds": time.as_secs_f64(), "bound": name(*bound), "share_of_limit": share});
    let decode = |Decode { weights, tokens_per_second, h100_target }: &Decode| json!({"weights": weights, "tokens_per_second": tokens_per_second, "h100_target": h100_target});
    let attention = |CausalAttention { tokens, flops_per_second, h100_target }: &CausalAttention| json!({"tokens": tokens, "flops_per_second": flops_per_second, "h100_target": h100_target});
    json!({
        "format_version": FORMAT_VERSION,
        "paceline_version": env!("CARGO_PKG_VERSION"),
        "device": processor.to_string(),
        "gpus": usize::from(processor.gpu().is_some()) + other_gpus.len(),
        "all_reduce": all_reduce.iter().map(|it| json!({"bytes": it.bytes, "seconds": it.time.as_secs_f64()})).collect::<Value>(),
        "simulated": processor.is_simulated(),
        "passed": passed,
        "backends": findings.json(),
        "comparisons": comparisons.iter().map(comparison).collect::<Value>(),
        "bytes_per_second": speed.map(|speed| speed.bytes_per_second),
        "flops_per_second": speed.map(|speed| speed.flops_per_second),
        "timings": speed.iter().flat_map(|speed| &speed.timings).map(timing).collect::<Value>(),
        "decode": speed.iter().flat_map(|speed| &speed.decode).map(decode).collect::<Value>(),
        "causal_attention": speed.map(|speed| attention(&speed.causal_attention)),
    })
}

fn name(bound: Bound) -> &'static str {
    match bound {
        Bound::Bandwidth => "bandwidth",
        Bound::Arithmetic => "arithmetic",
    }
}
