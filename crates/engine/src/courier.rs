//! Hands each step's updates to their requests, as a task of the runtime that reads them.
//!
//! The engine's thread thus wakes one task for a step, not one for each token, and goes on with the next step.

use ahash::HashMap;
use paceline_core::RequestId;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::{Failure, Update};

pub type Message = Result<Update, Failure>;

pub struct Delivery {
    pub request: RequestId,
    pub update: Update,
    /// Sent in place of the update.
    pub failure: Option<Box<Failure>>,
}

impl Delivery {
    /// A row that has read part of a prompt has nothing to tell.
    pub fn has_news(&self) -> bool {
        !self.update.tokens.is_empty() || self.update.end.is_some()
    }
}

pub enum Mail {
    /// Unbounded, so that a client that stops reading holds up no one. A `Backlog` bounds what piles up.
    Open(RequestId, UnboundedSender<Message>),
    Step(Vec<Delivery>),
    Close(RequestId),
    FailAll(Failure),
}

/// Mail is sent under the engine's lock, which puts it in order.
pub struct Courier(UnboundedSender<Mail>);

impl Courier {
    pub fn start(runtime: &Handle) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        runtime.spawn(deliver(receiver));
        Self(sender)
    }

    pub fn send(&self, mail: Mail) {
        // Once the runtime has ended, there is no one left to read it.
        let _ = self.0.send(mail);
    }
}

/// A receiver that is gone has cancelled its request, or is about to, so sending may fail.
async fn deliver(mut mailbox: UnboundedReceiver<Mail>) {
    let mut clients = HashMap::default();
    while let Some(mail) = mailbox.recv().await {
        match mail {
            Mail::Open(request, client) => _ = clients.insert(request, client),
            Mail::Step(deliveries) => {
                for Delivery { request, update, failure } in deliveries {
                    let is_last = update.timeline.is_some();
                    let message = failure.map_or(Ok(update), |failure| Err(*failure));
                    if let Some(client) = clients.get(&request) {
                        let _ = client.send(message);
                    }
                    if is_last {
                        clients.remove(&request);
                    }
                }
            }
            Mail::Close(request) => _ = clients.remove(&request),
            Mail::FailAll(failure) => clients.drain().for_each(|(_, client)| _ = client.send(Err(failure.clone()))),
        }
    }
}
