//! Writes a term as a plain regular expression: it finds the term's states, merges like ones, and removes them in turn.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use indexmap::IndexSet;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir};

use super::super::size::Work;
use super::{Automaton, Node, TOO_COMPLEX, Term};

const MAX_STATES: usize = 4000;
const MAX_BYTES: usize = 64 << 10;

#[derive(Clone, PartialEq, Eq, Hash)]
struct State {
    is_final: bool,
    /// One for each letter.
    next: Vec<usize>,
}

impl Automaton {
    /// `None` if no string fits.
    pub fn print(&mut self, term: Term, work: &mut Work) -> Result<Option<String>, String> {
        if !self.printed.contains_key(&term) {
            let text = self.print_anew(term, work)?;
            self.printed.insert(term, text);
        }
        work.spend_on(self.printed[&term].as_deref().unwrap_or_default())?;
        Ok(self.printed[&term].clone())
    }

    fn print_anew(&mut self, term: Term, work: &mut Work) -> Result<Option<String>, String> {
        let (letters, looks_back) = self.alphabet(term, work)?;
        let mut found = IndexSet::from([(term, None)]);
        let mut states = Vec::new();
        while let Some(&(term, before)) = found.get_index(states.len()) {
            if states.len() == MAX_STATES {
                return Err(TOO_COMPLEX.into());
            }
            let mut next = Vec::new();
            for character in letters.iter().map(|letter| letter.ranges()[0].start()) {
                let rest = self.read(term, (before, Some(character)), &mut Vec::new(), work)?;
                next.push(found.insert_full((rest, Some(if looks_back { character } else { ' ' }))).0);
            }
            let is_final = self.read(term, (before, None), &mut Vec::new(), work)? == super::ANYTHING;
            states.push(State { is_final, next });
        }
        let Some(text) = Graph::new(&minimise(&states, work)?, &letters, work)?.reduce(work)? else { return Ok(None) };
        let text = format!("^{text}$");
        // It may be nested too deeply.
        regex_syntax::parse(&text).map_err(|_| TOO_COMPLEX)?;
        Ok(Some(text))
    }

    /// The sets of characters that `term` tells apart, and whether the character before matters to it.
    fn alphabet(&self, term: Term, work: &mut Work) -> Result<(Vec<ClassUnicode>, bool), String> {
        let mut seen = HashSet::new();
        let mut unseen = vec![term];
        let mut classes = BTreeSet::new();
        let mut looks_back = false;
        while let Some(term) = unseen.pop() {
            work.spend(2)?;
            match &self.nodes[term] {
                _ if !seen.insert(term) => {}
                Node::Or(parts) | Node::And(parts) => unseen.extend(parts),
                Node::Not(inner) => unseen.push(*inner),
                Node::Loop(index) => unseen.push(self.loops[*index]),
                Node::Char(class, next) => {
                    classes.insert(*class);
                    unseen.push(*next);
                }
                Node::After(class) => {
                    classes.insert(*class);
                    looks_back = true;
                }
                Node::Start | Node::End => {}
            }
        }
        let mut letters = vec![ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])];
        for class in classes.into_iter().map(|class| self.unicode_class(class)) {
            work.spend(letters.iter().map(|letter| 8 + letter.ranges().len() + class.ranges().len()).sum())?;
            let split = |mut outside: ClassUnicode| {
                let mut inside = outside.clone();
                inside.intersect(&class);
                outside.difference(&class);
                [inside, outside]
            };
            letters = letters.into_iter().flat_map(split).filter(|letter| !letter.ranges().is_empty()).collect();
        }
        Ok((letters, looks_back))
    }
}

/// Moore's algorithm. The first state stays the first.
fn minimise(states: &[State], work: &mut Work) -> Result<Vec<State>, String> {
    let mut groups = vec![0; states.len()];
    loop {
        work.spend(states.len() * (4 + states[0].next.len() / 4))?;
        let mut merged = IndexSet::new();
        let outline = |state: &State| State { next: state.next.iter().map(|&next| groups[next]).collect(), ..*state };
        let finer: Vec<usize> = states.iter().map(|state| merged.insert_full(outline(state)).0).collect();
        if finer == groups {
            return Ok(merged.into_iter().collect());
        }
        groups = finer;
    }
}

/// States with expressions between them. The last two are an entrance and an exit.
struct Graph {
    /// The alternatives that lead from each state to others.
    outgoing: Vec<BTreeMap<usize, Vec<String>>>,
    incoming: Vec<BTreeSet<usize>>,
}

impl Graph {
    fn new(states: &[State], letters: &[ClassUnicode], work: &mut Work) -> Result<Self, String> {
        let entrance = states.len();
        let exit = states.len() + 1;
        let mut graph = Self { outgoing: vec![BTreeMap::new(); exit + 1], incoming: vec![BTreeSet::new(); exit + 1] };
        graph.link(entrance, 0, String::new());
        let is_dead = |index: usize| !states[index].is_final && states[index].next.iter().all(|&next| next == index);
        let dead = (0..states.len()).find(|&index| is_dead(index));
        for (from, state) in states.iter().enumerate() {
            let mut ranges: HashMap<usize, Vec<ClassUnicodeRange>> = HashMap::new();
            for (letter, &to) in letters.iter().zip(&state.next).filter(|(_, to)| Some(**to) != dead) {
                work.spend(letter.ranges().len())?;
                ranges.entry(to).or_default().extend(letter.ranges());
            }
            for (to, ranges) in ranges {
                graph.link(from, to, Hir::class(Class::Unicode(ClassUnicode::new(ranges))).to_string());
            }
            if state.is_final {
                graph.link(from, exit, String::new());
            }
        }
        Ok(graph)
    }

    fn link(&mut self, from: usize, to: usize, text: String) {
        self.outgoing[from].entry(to).or_default().push(text);
        self.incoming[to].insert(from);
    }

    fn reduce(mut self, work: &mut Work) -> Result<Option<String>, String> {
        let entrance = self.outgoing.len() - 2;
        let exit = self.outgoing.len() - 1;
        let mut left: Vec<usize> = (0..entrance).collect();
        while !left.is_empty() {
            work.spend(left.len() / 8)?;
            // The state with the fewest paths through it makes the fewest copies.
            let paths = |index: &usize| {
                let state = left[*index];
                let looped = usize::from(self.incoming[state].contains(&state));
                (self.incoming[state].len() - looped) * (self.outgoing[state].len() - looped)
            };
            let index = (0..left.len()).rev().min_by_key(paths).unwrap_or_default();
            self.remove(left.remove(index), work)?;
        }
        Ok(self.outgoing[entrance].remove(&exit).map(either))
    }

    fn remove(&mut self, state: usize, work: &mut Work) -> Result<(), String> {
        let repeated =
            self.outgoing[state].remove(&state).map_or(String::new(), |all| format!("(?:{})*", all.join("|")));
        self.incoming[state].remove(&state);
        let onward = std::mem::take(&mut self.outgoing[state]).into_iter().map(|(to, texts)| (to, either(texts)));
        let onward: Vec<(usize, String)> = onward.collect();
        onward.iter().for_each(|(to, _)| _ = self.incoming[*to].remove(&state));
        for from in std::mem::take(&mut self.incoming[state]) {
            let head = self.outgoing[from].remove(&state).map(either).unwrap_or_default();
            for (to, tail) in &onward {
                let text = format!("{head}{repeated}{tail}");
                if text.len() > MAX_BYTES {
                    return Err(TOO_COMPLEX.into());
                }
                work.spend(8 + text.len() / 4)?;
                self.link(from, *to, text);
            }
        }
        Ok(())
    }
}

fn either(mut texts: Vec<String>) -> String {
    if texts.len() == 1 { texts.remove(0) } else { format!("(?:{})", texts.join("|")) }
}
