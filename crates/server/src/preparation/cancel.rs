use paceline_text::Cancellation;

/// A handler's future is dropped when its client leaves.
#[derive(Default)]
pub struct CancelOnDrop(pub Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
