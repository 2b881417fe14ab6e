//! Writes results as a terminal table, JSON, CSV, an HTML page or an SVG chart.

mod chart;
mod csv;
mod curves;
mod facts;
mod html;
mod names;
mod table;
#[cfg(test)]
mod tests;
mod timeline;

use std::fs::{File, OpenOptions};
use std::io::{BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use crate::report::Report;

#[derive(Args)]
#[command(next_help_heading = "Results")]
pub struct OutputFlags {
    /// The whole result, with each token's time
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// One row for each run
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// A report in one file, which needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The curve of each user's speed against throughput
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Stored results to show beside this one, or without a server on their own
    #[arg(long, num_args = 1.., value_name = "FILE")]
    compare: Vec<PathBuf>,
    /// This result's name in reports [default: the model and its precision]
    #[arg(long)]
    pub label: Option<String>,
}

pub struct Output<'a> {
    flags: &'a OutputFlags,
    stored: Vec<Report>,
}

/// Writes one format. The reports are the stored results, followed by the new one.
type Writer = fn(&[&Report], &mut dyn Write) -> Result<()>;

impl OutputFlags {
    /// Checks the output paths and reads the stored results, so that a mistake shows before the run and not after it.
    /// No file is changed. `inputs` are files that must not be overwritten.
    pub fn open(&self, inputs: &[Option<&Path>]) -> Result<Output<'_>> {
        let inputs = inputs.iter().flatten().copied().chain(self.compare.iter().map(PathBuf::as_path));
        let mut taken: Vec<PathBuf> = inputs.filter_map(|path| path.canonicalize().ok()).collect();
        for (flag, path, _) in self.files() {
            let real = writable(path).with_context(|| format!("cannot write {} ({flag})", path.display()))?;
            ensure!(!taken.contains(&real), "{flag} would overwrite {}, which another flag names too", path.display());
            taken.push(real);
        }
        Ok(Output { flags: self, stored: self.compare.iter().map(|path| Report::read(path)).collect::<Result<_>>()? })
    }

    fn files(&self) -> impl Iterator<Item = (&'static str, &Path, Writer)> {
        let all: [(_, _, Writer); 4] = [
            ("--json", &self.json, write_json),
            ("--csv", &self.csv, csv::write),
            ("--html", &self.html, html::write),
            ("--svg", &self.svg, curves::write_picture),
        ];
        all.into_iter().filter_map(|(flag, path, writer)| Some((flag, path.as_deref()?, writer)))
    }
}

impl Output<'_> {
    pub fn has_stored_results(&self) -> bool {
        !self.stored.is_empty()
    }

    /// Writes every output. If one file fails, the others are still written.
    pub fn write(&self, new: Option<&Report>) -> Result<()> {
        if new.is_none() && self.flags.json.is_some() {
            bail!("--json stores a new result, so it needs --url");
        }
        let reports: Vec<&Report> = self.stored.iter().chain(new).collect();
        let write_file = |(flag, path, writer): (&str, &Path, Writer)| {
            let writing = File::create(path).map_err(Into::into).and_then(|file| {
                let mut file = BufWriter::new(file);
                writer(&reports, &mut file).and_then(|()| Ok(file.flush()?))
            });
            writing.with_context(|| format!("cannot write {} ({flag})", path.display()))
        };
        let written: Vec<Result<()>> = self.flags.files().map(write_file).collect();
        let text: Vec<String> =
            reports.iter().zip(names::of(&reports)).map(|(report, name)| table::text(report, name)).collect();
        match std::io::stdout().write_all(text.join("\n").as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => written.into_iter().collect(),
        }
    }
}

/// Checks that a file can be written, and returns its canonical path.
fn writable(path: &Path) -> std::io::Result<PathBuf> {
    let is_new = !path.exists();
    OpenOptions::new().append(true).create(true).open(path)?;
    let real = path.canonicalize().unwrap_or(path.into());
    if is_new {
        std::fs::remove_file(&real)?;
    }
    Ok(real)
}

fn write_json(reports: &[&Report], out: &mut dyn Write) -> Result<()> {
    serde_json::to_writer_pretty(&mut *out, &reports.last())?;
    Ok(writeln!(out)?)
}
