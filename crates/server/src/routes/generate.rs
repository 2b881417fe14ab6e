//! The one way from a generating route to the engine and back.

use std::sync::Arc;

use axum::response::Response;
use paceline_engine::Updates;
use paceline_text::TextOutput;

use crate::Service;
use crate::arrival::Arrival;
use crate::error::ApiError;
use crate::preparation::blocking;
use crate::reply::{self, Context, ReplyId, Writer};
use crate::request::{Fields, Generation, Incoming, ParsedRequest};

/// Reads the part of a request that is its route's own.
type Read<Settings> = fn(&Fields, &Service, &Arrival) -> Result<(ParsedRequest, Settings), ApiError>;

/// Headers go out only once the queue has accepted the request, so a stream can still get a 4xx.
pub async fn generate<W: Writer>(mut incoming: Incoming, read: Read<W::Settings>) -> Result<Response, ApiError> {
    let service = Arc::clone(&incoming.service);
    let rejection = Rejection(Some(Arc::clone(&service)));
    let checked = incoming.with_fields(move |fields, service, arrival| {
        let model = service.model.name_for(fields.string("model")?.as_deref())?;
        let (mut parsed, settings) = read(fields, service, arrival)?;
        let grammar = parsed.grammar.take();
        let reply_id = format!("{}{:032x}", W::ID_PREFIX, rand::random::<u128>()).into();
        Ok((Generation::new(fields, service, model, parsed, arrival, reply_id)?, grammar, settings))
    });
    let (mut generation, grammar, settings) = checked.await?;
    if let Some(grammar) = grammar {
        generation.set_grammar(grammar.compile(&service, incoming.arrival.client()).await?);
    }

    let workers = service.preparation.workers_for(incoming.arrival.client());
    let reply_id = ReplyId(Arc::clone(&generation.request.reply_id));
    let is_stream = generation.presentation.stream;
    let choices = generation.request.choices();
    let turn = service.preparation.entrance.acquire(incoming.arrival.client()).await;
    let context = Context::new(generation, service, workers.clone());
    let accepted = blocking(move || {
        let updates = submit(&context, &incoming.arrival)?;
        rejection.withdraw();
        drop((turn, incoming));
        Ok::<_, ApiError>((W::new(context, settings), updates))
    });
    let (writer, updates) = accepted.await??;
    let mut response = if is_stream {
        reply::stream(writer, updates, workers)
    } else {
        reply::whole(writer, updates, choices).await?
    };
    response.extensions_mut().insert(reply_id);
    Ok(response)
}

fn submit(Context { generation, service, .. }: &Context, arrival: &Arrival) -> Result<Updates, ApiError> {
    let tokenizer = Arc::clone(&service.text.tokenizer);
    let rules = Arc::clone(&generation.rules);
    let prompts = generation.request.prompts.clone();
    let per_prompt = generation.request.seeds.len();
    let updates = service.engine.submit(&generation.request, arrival.at, move |choice| {
        Box::new(TextOutput::new(&tokenizer, &rules, &prompts[choice / per_prompt].tokens))
    });
    updates.map_err(|error| ApiError::from_submit(error, service.overload))
}

/// Counts a request as rejected when it is dropped, so also if its client has left meanwhile.
struct Rejection(Option<Arc<Service>>);

impl Rejection {
    fn withdraw(mut self) {
        self.0 = None;
    }
}

impl Drop for Rejection {
    fn drop(&mut self) {
        self.0.iter().for_each(|service| service.engine.count_rejection());
    }
}
