//! Measures any OpenAI-compatible server from outside, and predicts Paceline on a virtual clock.
