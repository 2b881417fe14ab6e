//! The async runtime for requests, whose work Ctrl-C can interrupt.

use anyhow::Result;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::Ending;

pub struct InterruptibleRuntime {
    pub(super) tokio: &'static Runtime,
    pub(super) interrupted: watch::Receiver<bool>,
}

impl InterruptibleRuntime {
    pub fn start() -> Result<Self> {
        // The runtime is leaked so that Ctrl-C keeps working: once a signal is caught, its default action never
        // returns.
        let runtime: &Runtime = Box::leak(Box::new(Runtime::new()?));
        let (tell, interrupted) = watch::channel(false);
        let signals = runtime.block_on(async { [SignalKind::interrupt(), SignalKind::terminate()].map(signal) });
        for signal in signals {
            let mut signal = signal?;
            let tell = tell.clone();
            runtime.spawn(async move {
                while signal.recv().await.is_some() {
                    // A second Ctrl-C ends the process at once. So does the first, if no measurement is running.
                    if tell.send_replace(true) || tell.is_closed() {
                        std::process::exit(Ending::INTERRUPTED_STATUS.into());
                    }
                }
            });
        }
        Ok(Self { tokio: runtime, interrupted })
    }

    /// Runs `work` to its end, or returns `None` after Ctrl-C.
    pub fn wait<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.tokio.block_on(unless(self.interrupted.clone(), work))
    }

    pub fn is_interrupted(&self) -> bool {
        *self.interrupted.borrow()
    }
}

/// Runs `work` to its end, or returns `None` once `stop` is true.
pub async fn unless<T>(mut stop: watch::Receiver<bool>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        _ = stop.wait_for(|&stop| stop) => None,
        result = work => Some(result),
    }
}
