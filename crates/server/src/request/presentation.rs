/// What a reply contains, and how it is sent.
pub struct Presentation {
    pub model: String,
    pub stream: bool,
    pub usage_chunk: bool,
    pub usage_on_every_chunk: bool,
    pub echo: bool,
    pub token_ids: bool,
    pub token_timings: bool,
}
