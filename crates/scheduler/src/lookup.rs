//! Guesses a sequence's next tokens from an earlier place where its last tokens stand, at a constant cost a token.
//!
//! Every generated token shows whether the guess was right, drafted or not, so the odds are learnt for nothing.

use paceline_core::TokenId;

use crate::Speculation;
use crate::text::Text;

/// The latest places that are compared when a new match is needed.
const CANDIDATES: usize = 12;
/// That a match goes on, before the sequence has shown otherwise: for one of 1, 2, 4, 8, and 16 or more tokens.
const USUAL_ODDS: [f32; 5] = [0.15, 0.3, 0.55, 0.75, 0.9];
const LEARNING_RATE: f32 = 0.12;

pub struct Lookup {
    /// For each hash of an n-gram of the least length, the position after its latest place; 0 for none.
    latest: Vec<u32>,
    /// For each token that has been read, the same for the place before the one that it ends.
    earlier: Vec<u32>,
    current: Option<Match>,
    odds: [f32; USUAL_ODDS.len()],
}

/// The `len` tokens before position `next` are also the text's last.
#[derive(Clone, Copy)]
struct Match {
    next: usize,
    len: usize,
}

impl Default for Lookup {
    fn default() -> Self {
        Self { latest: Vec::new(), earlier: Vec::new(), current: None, odds: USUAL_ODDS }
    }
}

impl Lookup {
    /// Takes in the tokens that are new.
    pub fn read(&mut self, text: &Text, settings: &Speculation) {
        let read = self.earlier.len();
        if self.latest.len() < text.len() {
            self.latest = vec![0; (text.len() * 3 / 2).next_power_of_two()];
            self.earlier.clear();
            self.earlier.reserve(self.latest.len());
        }
        for position in self.earlier.len()..text.len() {
            self.file(text, position, settings.shortest_match);
            if position >= read.max(text.prompt.len()) {
                self.current = self.follow(text, position).or_else(|| self.search(text, position, settings));
            }
        }
    }

    /// For each guess in turn, the chance that it and all before it are right.
    pub fn chances(&self) -> impl Iterator<Item = f32> {
        self.current.into_iter().flat_map(|current| current.len..).scan(1.0, |chance, len| {
            *chance *= self.odds[class(len)];
            Some(*chance)
        })
    }

    pub fn guesses(&self, text: &Text, count: usize) -> Vec<TokenId> {
        // A match that runs into the end of the text repeats itself.
        let source = self.current.map_or(0..0, |current| current.next..text.len());
        source.cycle().take(count).map(|position| text[position]).collect()
    }

    fn file(&mut self, text: &Text, position: usize, len: usize) {
        let mix = |hash: u64, at| (hash.rotate_left(23) ^ u64::from(text[at].0)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = ((position + 1).saturating_sub(len)..=position).fold(0, mix);
        let slot = (hash >> 32) as usize & (self.latest.len() - 1);
        self.earlier.push(std::mem::replace(&mut self.latest[slot], position as u32 + 1));
    }

    fn follow(&mut self, text: &Text, position: usize) -> Option<Match> {
        let Match { next, len } = self.current?;
        let (right, odds) = (text[next] == text[position], &mut self.odds[class(len)]);
        *odds += LEARNING_RATE * (f32::from(right) - *odds);
        right.then_some(Match { next: next + 1, len: len + 1 })
    }

    /// The longest match that ends at `position`, and of those the latest.
    fn search(&self, text: &Text, position: usize, settings: &Speculation) -> Option<Match> {
        let before = |end: usize| Some(self.earlier[end - 1] as usize).filter(|&next| next > 0);
        let mut best = Match { next: 0, len: 0 };
        for next in std::iter::successors(before(position + 1), |&next| before(next)).take(CANDIDATES) {
            let same = |back: &usize| text[next - 1 - back] == text[position - back];
            let len = (0..settings.longest_match.min(next)).take_while(same).count();
            if len > best.len {
                best = Match { next, len };
            }
        }
        (best.len >= settings.shortest_match).then_some(best)
    }
}

fn class(len: usize) -> usize {
    (len.ilog2() as usize).min(USUAL_ODDS.len() - 1)
}
