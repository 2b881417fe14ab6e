//! Finds calls in a reply, a character at a time, so that it cannot matter how the text is cut.
//!
//! A call is held back until it is whole. One that is malformed, cut off or for an unknown tool comes out
//! as the text that it was. Beside the markup of calls, only the white space next to them is dropped.

use std::mem::take;

use paceline_core::{Delta, Part};

use super::json::{ObjectScanner, Scanned, is_object, name_and_arguments};
use super::{CallRules, HERMES_CLOSE, MISTRAL_ARGUMENTS, MISTRAL_ID, ToolFormat};
use crate::marker::MarkerScanner;

/// For `name[CALL_ID]id[ARGS]`.
const MAX_HEAD_BYTES: usize = 512;

#[derive(Clone, Copy, Debug)]
enum State {
    Text,
    /// After an opening marker, or a list's bracket or comma.
    Opened,
    /// Mistral's name before the arguments, from this byte of `held`.
    Head(usize),
    /// From this byte of `held`, after a head that began at that one.
    Object {
        start: usize,
        head: Option<usize>,
        scanner: ObjectScanner,
    },
    /// After an element of a list.
    Listed,
    /// This many bytes into Hermes' closing marker.
    Closing(usize),
}

pub struct CallParser {
    rules: CallRules,
    state: State,
    opener: MarkerScanner,
    /// Text that is settled, and not yet in a delta.
    text: String,
    /// The text of the call that is being read.
    held: String,
    /// A call that lacks only its closing marker.
    unclosed: Option<Part>,
    in_list: bool,
    /// Whether a marker opened what is held.
    marked: bool,
    /// Whether there has been text since the start or the last call.
    in_prose: bool,
    calls: usize,
}

impl CallParser {
    pub fn new(rules: &CallRules) -> Self {
        Self {
            rules: rules.clone(),
            state: State::Text,
            opener: MarkerScanner::default(),
            text: String::new(),
            held: String::new(),
            unclosed: None,
            in_list: false,
            marked: false,
            in_prose: false,
            calls: 0,
        }
    }

    /// Whether the reply has the only call that it may have. Nothing after that is read.
    pub fn is_full(&self) -> bool {
        self.calls > 0 && !self.rules.several
    }

    pub fn push(&mut self, text: &str, delta: &mut Delta) {
        for letter in text.chars() {
            if !self.is_full() && !self.read(letter, delta) {
                self.give_up();
                self.read(letter, delta);
            }
        }
        delta.push(Part::Text(take(&mut self.text)));
    }

    /// Returns whether the reply has a call. A model may end its reply in place of closing a call.
    pub fn finish(&mut self, by_model: bool, delta: &mut Delta) -> bool {
        if by_model && let Some(call) = self.unclosed.take() {
            self.emit(call, delta);
        }
        let rest = take(&mut self.held) + &self.opener.take();
        if self.in_prose || self.calls == 0 || !rest.trim().is_empty() {
            self.text += &rest;
        }
        (self.state, self.unclosed) = (State::Text, None);
        delta.push(Part::Text(take(&mut self.text)));
        self.calls > 0
    }

    /// Returns false, without taking `letter`, if that shows the held text to be no call.
    fn read(&mut self, letter: char, delta: &mut Delta) -> bool {
        let (format, at) = (self.rules.format, self.held.len());
        self.state = match (self.state, letter) {
            (State::Text, _) => return self.read_text(letter, delta),
            (State::Opened | State::Listed | State::Closing(0), _) if letter.is_whitespace() => self.state,
            (State::Opened, '{') => return self.begin_object(None, delta),
            (State::Opened, '[') if self.marked && !self.in_list => {
                self.in_list = true;
                State::Opened
            }
            (State::Opened, _) if format.is_mistral() && !self.in_list => State::Head(at),
            (State::Head(head), '{') => return self.begin_object(Some(head), delta),
            (State::Head(head), _) if at - head < MAX_HEAD_BYTES && letter != '\n' => self.state,
            (State::Object { start, head, mut scanner }, _) => match scanner.push(letter) {
                Scanned::More => State::Object { start, head, scanner },
                Scanned::Whole => {
                    self.held.push(letter);
                    self.end_object(start, head, delta);
                    return true;
                }
                Scanned::Foreign => return false,
            },
            (State::Listed, ',') => State::Opened,
            (State::Listed, ']') => {
                self.held.clear();
                self.state = if format == ToolFormat::Hermes { State::Closing(0) } else { State::Text };
                return true;
            }
            (State::Closing(matched), _) if HERMES_CLOSE[matched..] == *letter.encode_utf8(&mut [0; 4]) => {
                self.held.clear();
                self.unclosed.take().into_iter().for_each(|call| self.emit(call, delta));
                self.state = State::Text;
                return true;
            }
            (State::Closing(matched), _) if HERMES_CLOSE[matched..].starts_with(letter) => State::Closing(matched + 1),
            _ => return false,
        };
        self.held.push(letter);
        true
    }

    fn read_text(&mut self, letter: char, delta: &mut Delta) -> bool {
        let may_be_bare = self.rules.format == ToolFormat::Llama && !self.in_prose && !self.opener.has_begun();
        if may_be_bare && (letter == '{' || self.calls > 0 && matches!(letter, ';' | ',')) {
            self.open(false);
            if letter == '{' {
                return self.begin_object(None, delta);
            }
            self.held.push(letter);
            return true;
        }
        let settled = self.text.len();
        if self.opener.push(letter, self.rules.format.opener(), &mut self.text) {
            self.open(true);
        }
        self.in_prose |= self.text.len() > settled;
        true
    }

    fn open(&mut self, marked: bool) {
        (self.held, self.state, self.marked, self.in_list) = (self.opener.take(), State::Opened, marked, false);
    }

    fn begin_object(&mut self, head: Option<usize>, delta: &mut Delta) -> bool {
        self.state = State::Object { start: self.held.len(), head, scanner: ObjectScanner::default() };
        self.read('{', delta)
    }

    fn end_object(&mut self, start: usize, head: Option<usize>, delta: &mut Delta) {
        let Some(call) = self.parse(start, head) else { return self.give_up() };
        if self.rules.format == ToolFormat::Hermes && !self.in_list {
            (self.state, self.unclosed) = (State::Closing(0), Some(call));
        } else {
            self.state = if self.in_list { State::Listed } else { State::Text };
            self.emit(call, delta);
        }
    }

    fn parse(&self, start: usize, head: Option<usize>) -> Option<Part> {
        let json = &self.held[start..];
        let (name, arguments) = match head.map(|head| self.held[head..start].trim_end()) {
            Some(head) => {
                let head = head.strip_suffix(MISTRAL_ARGUMENTS).unwrap_or(head);
                let name = head.split_once(MISTRAL_ID).map_or(head, |(name, _)| name);
                is_object(json).then(|| (name.to_owned(), json.to_owned()))?
            }
            None => {
                let (name, arguments) = name_and_arguments(json)?;
                // Without a marker, an object with only a name is more likely an answer.
                (name, arguments.or(self.marked.then(|| "{}".into()))?)
            }
        };
        self.rules.tools.iter().any(|tool| tool.name == name).then_some(Part::Call { name, arguments })
    }

    fn emit(&mut self, call: Part, delta: &mut Delta) {
        delta.push(Part::Text(take(&mut self.text)));
        delta.push(call);
        self.held.clear();
        (self.calls, self.in_prose) = (self.calls + 1, false);
    }

    fn give_up(&mut self) {
        self.text += &take(&mut self.held);
        (self.state, self.unclosed, self.in_prose) = (State::Text, None, true);
    }
}
