//! Runs a folder of PTX cases: `scripts/gpu-sim --oracle DIR`.

use std::path::Path;
use std::process::ExitCode;

use paceline_gpu_sim::{Config, oracle};

fn run() -> Result<(), Box<dyn std::error::Error>> {
    let [folder] = &std::env::args_os().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: scripts/gpu-sim --oracle DIR".into());
    };
    let cases = oracle::cases(Path::new(folder))?;
    let config = Config::from_env()?;
    let mut failed = 0;
    for case in &cases {
        let own = case.architecture().ok().filter(|_| std::env::var_os("GPU_SIM_ARCH").is_none());
        match case.run(Config { arch: config.arch.max(own.unwrap_or(0)), ..config.clone() }) {
            Ok(()) => println!("pass {}", case.name()),
            Err(error) => {
                println!("FAIL {}: {error}", case.name());
                failed += 1;
            }
        }
    }
    if failed == 0 { Ok(()) } else { Err(format!("{failed} of {} cases failed", cases.len()).into()) }
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("gpu-sim: {error}");
    ExitCode::FAILURE
}
