//! The runtime that requests run on, and Ctrl-C.

use anyhow::Result;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::Ending;

pub struct Clock {
    pub(super) runtime: &'static Runtime,
    pub(super) interrupted: watch::Receiver<bool>,
}

impl Clock {
    pub fn start() -> Result<Self> {
        // It outlives the clock, since a signal that was once caught never gets its default action back.
        let runtime: &Runtime = Box::leak(Box::new(Runtime::new()?));
        let (tell, interrupted) = watch::channel(false);
        let signals = runtime.block_on(async { [SignalKind::interrupt(), SignalKind::terminate()].map(signal) });
        for signal in signals {
            let (mut signal, tell) = (signal?, tell.clone());
            runtime.spawn(async move {
                while signal.recv().await.is_some() {
                    // A second Ctrl-C, or one with nothing to keep, ends the process at once.
                    if tell.send_replace(true) || tell.is_closed() {
                        std::process::exit(Ending::INTERRUPTED_STATUS.into());
                    }
                }
            });
        }
        Ok(Self { runtime, interrupted })
    }

    /// `None` after Ctrl-C.
    pub fn wait<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.runtime.block_on(unless(self.interrupted.clone(), work))
    }

    pub fn is_interrupted(&self) -> bool {
        *self.interrupted.borrow()
    }
}

pub async fn unless<T>(mut stop: watch::Receiver<bool>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        _ = stop.wait_for(|&stop| stop) => None,
        result = work => Some(result),
    }
}
