use axum::http::StatusCode;

/// The status for a request that finds the queue full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overload {
    #[default]
    TooManyRequests,
    /// Some routers try another replica only after a 503.
    Unavailable,
}

impl Overload {
    pub(crate) fn status(self) -> StatusCode {
        if self == Self::Unavailable { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::TOO_MANY_REQUESTS }
    }
}
