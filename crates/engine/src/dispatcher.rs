//! Sends each step's updates to their request handlers, from a task on the handlers' runtime.
//!
//! The engine's thread then wakes one task per step instead of one per token, and can start the next step sooner.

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
    /// A row that only computed a chunk of its prompt has nothing to send.
    pub fn has_content(&self) -> bool {
        !self.update.tokens.is_empty() || self.update.end.is_some()
    }
}

pub enum Command {
    /// Unbounded, so that a client that stops reading never blocks the engine. Its `Backlog` limits the memory.
    Open(RequestId, UnboundedSender<Message>),
    Deliver(Vec<Delivery>),
    Close(RequestId),
    FailAll(Failure),
}

/// Commands are sent under the engine's lock, which keeps them in order.
pub struct Dispatcher(UnboundedSender<Command>);

impl Dispatcher {
    pub fn start(runtime: &Handle) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        runtime.spawn(deliver(receiver));
        Self(sender)
    }

    pub fn send(&self, command: Command) {
        // Once the runtime has ended, there is no one left to read it.
        let _ = self.0.send(command);
    }
}

/// Errors in sending are ignored, since a handler that has dropped its receiver is cancelling its request.
async fn deliver(mut commands: UnboundedReceiver<Command>) {
    let mut clients = HashMap::default();
    while let Some(command) = commands.recv().await {
        match command {
            Command::Open(request, client) => _ = clients.insert(request, client),
            Command::Deliver(deliveries) => {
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
            Command::Close(request) => _ = clients.remove(&request),
            Command::FailAll(failure) => clients.drain().for_each(|(_, client)| _ = client.send(Err(failure.clone()))),
        }
    }
}
