//! The process that runs trials, as the server sees it. It reads requests and writes outcomes, one JSON line each.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::trial::{Failure, Outcome, Request, Trial};
use super::watchdog::{Activity, LONG_PATIENCE, PATIENCE, SAMPLE_EVERY, Watchdog};

pub struct Child {
    process: process::Child,
    outcomes: Receiver<Outcome>,
}

impl Child {
    pub fn spawn(arguments: &[String]) -> Result<Self> {
        ensure!(!arguments.is_empty(), "this program has no worker");
        let mut command = Command::new(std::env::current_exe()?);
        // A profile turns graphs off, which would spoil the timings.
        command.env_remove("PACELINE_KERNEL_PROFILE");
        let mut process = command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(process.stdout.take().context("its output")?).split(b'\n');
        let (sender, outcomes) = mpsc::channel();
        thread::spawn(move || {
            // A library or a profiler may print lines of its own.
            let mut parsed = lines.map_while(Result::ok).filter_map(|line| serde_json::from_slice(&line).ok());
            parsed.try_for_each(|outcome| sender.send(outcome))
        });
        Ok(Self { process, outcomes })
    }

    /// The outcome is [`Outcome::Skipped`] if `deadline` comes first.
    pub fn ask(&mut self, request: &Request, deadline: Option<Instant>) -> Outcome {
        let line = serde_json::to_string(request).expect("a request is plain data") + "\n";
        // If the child has ended, that shows below.
        let _ = self.process.stdin.as_mut().map(|input| input.write_all(line.as_bytes()));
        let may_be_slow = request.trial.as_ref().is_none_or(Trial::is_plain);
        let mut watchdog = Watchdog::new(if may_be_slow { LONG_PATIENCE } else { PATIENCE });
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            match self.outcomes.recv_timeout(SAMPLE_EVERY) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Disconnected) => return Outcome::Failed(self.cause_of_death()),
                Err(RecvTimeoutError::Timeout) if watchdog.sees_a_hang(Activity::of(self.process.id())) => {
                    return Outcome::Failed(Failure::Hung);
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        Outcome::Skipped
    }

    fn cause_of_death(&mut self) -> Failure {
        match self.process.wait() {
            // These come from outside, as when the host is out of memory.
            Ok(status)
                if matches!(status.signal(), Some(libc::SIGKILL | libc::SIGTERM | libc::SIGINT | libc::SIGHUP)) =>
            {
                Failure::Interrupted(format!("its process was ended by {status}"))
            }
            Ok(status) => Failure::Faulted(format!("its process ended with {status}")),
            Err(error) => Failure::Interrupted(error.to_string()),
        }
    }
}

impl Drop for Child {
    /// Killing also ends a kernel that hangs. After the wait, the child's GPU memory is free.
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
