//! The one way from a generating route to the engine and back.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use paceline_text::TextOutput;

use crate::Service;
use crate::error::ApiError;
use crate::reply::{self, Context, Writer};
use crate::request::{Ask, Caller, Fields, Generation, key_name, with_fields};

/// Headers go out only once the queue has accepted the request, so a stream can still get a 4xx.
pub async fn generate<W: Writer>(
    service: Arc<Service>,
    headers: &HeaderMap,
    body: Body,
    read: fn(&Fields, &Service) -> Result<Ask, ApiError>,
) -> Result<Response, ApiError> {
    let arrived = Instant::now();
    let reply_id = format!("{}{:032x}", W::ID_PREFIX, rand::random::<u128>());
    let caller = Caller { reply_id, key_name: key_name(headers, &service.secret) };
    let for_work = Arc::clone(&service);
    let accepted = with_fields(body, move |fields| {
        let service = &*for_work;
        let model = service.model.name_for(fields.string("model")?.as_deref())?;
        let generation = Generation::new(fields, service, model, read(fields, service)?, caller)?;
        let tokenizer = &service.text.tokenizer;
        let updates = service.engine.submit(&generation.request, arrived, |choice| {
            Box::new(TextOutput::new(tokenizer, &generation.rules, &generation.prompt_of(choice).tokens))
        });
        let updates = updates.map_err(|error| ApiError::from_submit(error, service.overload))?;
        let (stream, choices) = (generation.presentation.stream, generation.request.choices());
        Ok((W::new(Context::new(generation, Arc::clone(&for_work)), fields), updates, stream, choices))
    });
    let (writer, updates, stream, choices) = accepted.await.inspect_err(|_| service.engine.count_rejection())?;
    if stream { Ok(reply::stream(writer, updates)) } else { reply::whole(writer, updates, choices).await }
}
