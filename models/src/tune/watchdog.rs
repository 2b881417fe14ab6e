//! Tells a hang from slow work by what the child process does, not by the clock.
//!
//! A wait for the GPU sleeps, and no kernel of a trial takes seconds. All that is slow, such as translating PTX or
//! simulating a GPU, uses the CPU or is queued for it. So a busy machine makes no sound candidate look hung.

use std::time::Duration;

use sysinfo::{Pid, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

/// Time is counted in samples, so a suspended server does not wake up to find a hang.
pub const SAMPLE_EVERY: Duration = Duration::from_millis(250);
/// How long a trial may sleep.
pub const PATIENCE: Duration = Duration::from_secs(4);
/// For opening the GPU, and for a plain kernel, which may really take seconds on a small one.
pub const LONG_PATIENCE: Duration = Duration::from_secs(15);
/// Some of the driver's waits spin, so a trial's CPU time has a limit too.
const MAX_BUSY: Duration = Duration::from_secs(30);
/// Less than this between two samples is no work, since the driver's own threads always use a little.
const MIN_CPU_TIME: Duration = Duration::from_millis(20);

/// Watches one trial.
pub struct Watchdog {
    patience: Duration,
    cpu_time: Option<Duration>,
    asleep: Duration,
    busy: Duration,
}

/// Of a process.
#[derive(Clone, Copy)]
pub struct Activity {
    cpu_time: Duration,
    /// Whether its main thread has or awaits a CPU, or awaits the disk.
    is_active: bool,
}

impl Watchdog {
    pub fn new(patience: Duration) -> Self {
        Self { patience, cpu_time: None, asleep: Duration::ZERO, busy: Duration::ZERO }
    }

    /// Takes a sample every [`SAMPLE_EVERY`]. A process that cannot be seen counts as busy.
    pub fn sees_a_hang(&mut self, sample: Option<Activity>) -> bool {
        let mut used = SAMPLE_EVERY;
        if let Some(Activity { cpu_time, .. }) = sample {
            used = cpu_time.saturating_sub(self.cpu_time.replace(cpu_time).unwrap_or(cpu_time));
        }
        if used >= MIN_CPU_TIME || sample.is_some_and(|activity| activity.is_active) {
            self.asleep = Duration::ZERO;
            self.busy += used.clamp(MIN_CPU_TIME, SAMPLE_EVERY);
        } else {
            self.asleep += SAMPLE_EVERY;
        }
        self.asleep > self.patience || self.busy > MAX_BUSY
    }
}

impl Activity {
    pub fn of(process: u32) -> Option<Self> {
        let pid = Pid::from_u32(process);
        let mut system = System::new();
        let kinds = ProcessRefreshKind::nothing().without_tasks().with_cpu();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, kinds);
        let process = system.process(pid)?;
        Some(Self {
            cpu_time: Duration::from_millis(process.accumulated_cpu_time()),
            is_active: matches!(process.status(), ProcessStatus::Run | ProcessStatus::UninterruptibleDiskSleep),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a process that gets this share of a CPU.
    fn seconds_until_hung(share: f64, is_active: bool) -> u64 {
        let mut watchdog = Watchdog::new(PATIENCE);
        let mut times = (1..).map(|sample| SAMPLE_EVERY * sample);
        let hung = |time: &Duration| watchdog.sees_a_hang(Some(Activity { cpu_time: time.mul_f64(share), is_active }));
        times.find(hung).unwrap().as_secs()
    }

    #[test]
    fn sleep_is_soon_a_hang_and_a_process_that_lacks_cpu_time_gets_longer() {
        assert_eq!(seconds_until_hung(0.01, false), 4);
        assert_eq!(seconds_until_hung(1.0, true), 30);
        assert_eq!(seconds_until_hung(8.0, false), 30);
        assert_eq!(seconds_until_hung(0.25, true), 120);
        assert_eq!(seconds_until_hung(0.0, true), 375);
    }
}
