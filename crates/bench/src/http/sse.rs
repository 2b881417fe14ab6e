//! Parses server-sent events from a byte stream that may be split anywhere.

const MAX_EVENT_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Events {
    line: Vec<u8>,
    data: String,
    is_error: bool,
    after_return: bool,
}

#[derive(Debug, PartialEq)]
pub struct Event {
    pub data: String,
    pub is_error: bool,
}

impl Events {
    pub fn push(&mut self, bytes: &[u8]) -> Result<Vec<Event>, String> {
        let mut events = Vec::new();
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')) {
            let after_return = std::mem::replace(&mut self.after_return, piece.ends_with(b"\r"));
            match piece {
                b"\n" if after_return => {}
                [line @ .., b'\r' | b'\n'] => {
                    self.line.extend(line);
                    events.extend(self.end_line());
                }
                _ => self.line.extend(piece),
            }
        }
        if self.line.len() + self.data.len() > MAX_EVENT_BYTES {
            return Err(format!("an event of the stream is larger than {} MiB", MAX_EVENT_BYTES >> 20));
        }
        Ok(events)
    }

    fn end_line(&mut self) -> Option<Event> {
        let line = std::mem::take(&mut self.line);
        let line = String::from_utf8_lossy(&line);
        match line.trim_start_matches('\u{feff}').split_once(':') {
            None if line.is_empty() => {
                let event =
                    Event { data: std::mem::take(&mut self.data), is_error: std::mem::take(&mut self.is_error) };
                return (!event.data.trim().is_empty()).then_some(event);
            }
            Some(("event", name)) => self.is_error = name.trim() == "error",
            // Some versions of llama.cpp name the field itself `error`.
            Some((field @ ("data" | "error"), value)) => {
                self.is_error |= field == "error";
                self.data.extend([value.trim_start(), "\n"]);
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::Events;

    #[test]
    fn line_endings_comments_and_splits_do_not_matter() {
        for ending in ["\n", "\r\n", "\r"] {
            let stream = ": hi\n\ndata: é\ndata:b\nid: 1\n\nevent: error\ndata: no\n\n".replace('\n', ending);
            for size in 1..=stream.len() {
                let mut events = Events::default();
                let all = stream.as_bytes().chunks(size).flat_map(|bytes| events.push(bytes).unwrap());
                let all: Vec<_> = all.map(|event| (event.data, event.is_error)).collect();
                assert_eq!(all, [("é\nb\n".into(), false), ("no\n".into(), true)], "{ending:?} in pieces of {size}");
            }
        }
    }
}
