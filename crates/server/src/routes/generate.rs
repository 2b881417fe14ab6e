//! The one way from a generating route to the engine and back.

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use paceline_text::TextOutput;

use crate::Service;
use crate::error::ApiError;
use crate::http::Arrival;
use crate::reply::{self, Context, ReplyId, Writer};
use crate::request::{Ask, Caller, Fields, Generation, with_fields};

/// Reads the part of a request that is its route's own.
type Read<Settings> = fn(&Fields, &Service, &Arrival) -> Result<(Ask, Settings), ApiError>;

/// Headers go out only once the queue has accepted the request, so a stream can still get a 4xx.
pub async fn generate<W: Writer>(
    service: Arc<Service>,
    arrival: Arrival,
    body: Body,
    read: Read<W::Settings>,
) -> Result<Response, ApiError> {
    let (arrived, reply_id) =
        (arrival.at, Arc::<str>::from(format!("{}{:032x}", W::ID_PREFIX, rand::random::<u128>())));
    let caller = Caller { reply_id: Arc::clone(&reply_id), arrival };
    let (for_work, rejection) = (Arc::clone(&service), Rejection(Some(service)));
    let accepted = with_fields(body, for_work.overload, move |fields| {
        let service = &*for_work;
        let model = service.model.name_for(fields.string("model")?.as_deref())?;
        let (ask, settings) = read(fields, service, &caller.arrival)?;
        let generation = Generation::new(fields, service, model, ask, caller)?;
        let tokenizer = &service.text.tokenizer;
        let updates = service.engine.submit(&generation.request, arrived, |choice| {
            Box::new(TextOutput::new(tokenizer, &generation.rules, &generation.prompt_of(choice).tokens))
        });
        let updates = updates.map_err(|error| ApiError::from_submit(error, service.overload))?;
        rejection.withdraw();
        let (stream, choices) = (generation.presentation.stream, generation.request.choices());
        Ok((W::new(Context::new(generation, Arc::clone(&for_work)), fields, settings), updates, stream, choices))
    });
    let (writer, updates, stream, choices) = accepted.await?;
    let mut response =
        if stream { reply::stream(writer, updates) } else { reply::whole(writer, updates, choices).await? };
    response.extensions_mut().insert(ReplyId(reply_id));
    Ok(response)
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
