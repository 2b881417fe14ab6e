//! Regular languages with intersection, complement and look-arounds, by derivatives.
//!
//! A term stands for what the rest of a string must be. Reading a character turns it into another term.

mod print;

use std::collections::HashMap;

use indexmap::IndexSet;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::pattern::LookAround;
use super::rule::Id;
use super::size::Work;

const MAX_TERMS: usize = 200_000;
const TOO_COMPLEX: &str = "it is too complex to write as a plain regular expression";

pub type Term = usize;
const NOTHING: Term = 0;
const ANYTHING: Term = 1;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Node {
    Or(Vec<Term>),
    And(Vec<Term>),
    Not(Term),
    /// A character of a class, and then a term.
    Char(usize, Term),
    /// The character before was of a class.
    After(usize),
    Start,
    End,
    /// An index into `loops`, so that a term can lead back to itself.
    Loop(usize),
}

type Ranges = Vec<(char, char)>;

pub struct Automaton {
    nodes: IndexSet<Node>,
    classes: IndexSet<Ranges>,
    loops: Vec<Term>,
    patterns: HashMap<Id, Term>,
    printed: HashMap<Term, Option<String>>,
}

impl Default for Automaton {
    fn default() -> Self {
        Self {
            nodes: [Node::Or(Vec::new()), Node::And(Vec::new())].into(),
            classes: IndexSet::new(),
            loops: Vec::new(),
            patterns: HashMap::new(),
            printed: HashMap::new(),
        }
    }
}

impl Automaton {
    /// The strings with a match of `tree` anywhere in them.
    pub fn search(&mut self, id: Id, tree: &Hir, work: &mut Work) -> Result<Term, String> {
        if let Some(&known) = self.patterns.get(&id) {
            return Ok(known);
        }
        let mut term = self.build(tree, ANYTHING, work)?;
        if !tree.properties().look_set_prefix().contains(Look::Start) {
            let any = self.class(vec![('\0', char::MAX)]);
            term = self.repeat(term, |this, again| Ok(this.add(Node::Char(any, again))))?;
        }
        self.patterns.insert(id, term);
        Ok(term)
    }

    pub fn exactly(&mut self, text: &str, work: &mut Work) -> Result<Term, String> {
        let end = self.add(Node::End);
        self.build(&Hir::literal(text.as_bytes()), end, work)
    }

    pub fn at_least(&mut self, characters: u64, work: &mut Work) -> Result<Term, String> {
        let any = self.class(vec![('\0', char::MAX)]);
        (0..characters).try_fold(ANYTHING, |next, _| self.check(work).map(|()| self.add(Node::Char(any, next))))
    }

    pub fn or(&mut self, terms: Vec<Term>) -> Term {
        self.join(terms, false)
    }

    pub fn and(&mut self, terms: Vec<Term>) -> Term {
        self.join(terms, true)
    }

    pub fn not(&mut self, term: Term) -> Term {
        match self.nodes[term] {
            _ if term == NOTHING => ANYTHING,
            _ if term == ANYTHING => NOTHING,
            Node::Not(inner) => inner,
            _ => self.add(Node::Not(term)),
        }
    }

    pub fn matches(&mut self, mut term: Term, text: &str, work: &mut Work) -> Result<bool, String> {
        let mut before = None;
        for next in text.chars().map(Some).chain([None]) {
            term = self.read(term, (before, next), &mut Vec::new(), work)?;
            before = next;
        }
        Ok(term == ANYTHING)
    }

    /// Flat and sorted, so that reading meets the same terms again.
    fn join(&mut self, terms: Vec<Term>, is_and: bool) -> Term {
        let mut parts = Vec::new();
        let decisive = if is_and { NOTHING } else { ANYTHING };
        for term in terms {
            match (&self.nodes[term], is_and) {
                _ if term == decisive => return decisive,
                (Node::And(inner), true) | (Node::Or(inner), false) => parts.extend(inner),
                _ => parts.push(term),
            }
        }
        parts.sort_unstable();
        parts.dedup();
        match parts[..] {
            [only] => only,
            _ => self.add(if is_and { Node::And(parts) } else { Node::Or(parts) }),
        }
    }

    fn add(&mut self, node: Node) -> Term {
        self.nodes.insert_full(node).0
    }

    fn class(&mut self, ranges: Ranges) -> usize {
        self.classes.insert_full(ranges).0
    }

    fn check(&self, work: &mut Work) -> Result<(), String> {
        if self.nodes.len() > MAX_TERMS { Err(TOO_COMPLEX.into()) } else { work.spend(2) }
    }

    fn repeat(
        &mut self,
        next: Term,
        body: impl FnOnce(&mut Self, Term) -> Result<Term, String>,
    ) -> Result<Term, String> {
        let index = self.loops.len();
        self.loops.push(NOTHING);
        let again = self.add(Node::Loop(index));
        let body = body(self, again)?;
        self.loops[index] = self.or(vec![body, next]);
        Ok(again)
    }

    /// A match of `tree`, and then `next`.
    fn build(&mut self, tree: &Hir, next: Term, work: &mut Work) -> Result<Term, String> {
        self.check(work)?;
        if let Some(look) = LookAround::of(tree) {
            let seen = match look.is_ahead {
                true => self.build(look.body, ANYTHING, work)?,
                false => self.behind(look.body, work)?,
            };
            let seen = if look.is_negated { self.not(seen) } else { seen };
            return Ok(self.and(vec![seen, next]));
        }
        match tree.kind() {
            HirKind::Empty => Ok(next),
            HirKind::Literal(bytes) => String::from_utf8_lossy(&bytes.0).chars().try_rfold(next, |next, character| {
                let class = self.class(vec![(character, character)]);
                self.check(work).map(|()| self.add(Node::Char(class, next)))
            }),
            HirKind::Class(class) => self.class_of(class, work).map(|class| self.add(Node::Char(class, next))),
            HirKind::Look(look) => self.assertion(*look).map(|seen| self.and(vec![seen, next])),
            HirKind::Capture(group) => self.build(&group.sub, next, work),
            HirKind::Concat(parts) => parts.iter().try_rfold(next, |next, part| self.build(part, next, work)),
            HirKind::Alternation(parts) => {
                let parts = parts.iter().map(|part| self.build(part, next, work)).collect::<Result<_, _>>()?;
                Ok(self.or(parts))
            }
            HirKind::Repetition(repetition) => {
                let tail = match repetition.max {
                    None => self.repeat(next, |this, again| this.build(&repetition.sub, again, work))?,
                    Some(max) => (repetition.min..max).try_fold(next, |tail, _| {
                        self.build(&repetition.sub, tail, work).map(|more| self.or(vec![more, next]))
                    })?,
                };
                (0..repetition.min).try_fold(tail, |tail, _| self.build(&repetition.sub, tail, work))
            }
        }
    }

    fn class_of(&mut self, class: &Class, work: &mut Work) -> Result<usize, String> {
        let class = match class {
            Class::Unicode(class) => class.clone(),
            Class::Bytes(class) => class.to_unicode_class().ok_or("it matches bytes, not characters")?,
        };
        work.spend(class.ranges().len())?;
        Ok(self.class(class.iter().map(|range| (range.start(), range.end())).collect()))
    }

    fn behind(&mut self, tree: &Hir, work: &mut Work) -> Result<Term, String> {
        let text =
            if let HirKind::Literal(bytes) = tree.kind() { String::from_utf8_lossy(&bytes.0) } else { "".into() };
        let class = match (tree.kind(), &text.chars().collect::<Vec<_>>()[..]) {
            (HirKind::Class(class), _) => self.class_of(class, work)?,
            (_, &[only]) => self.class(vec![(only, only)]),
            _ => {
                return Err(
                    "a look-behind may hold only one character or class, unless it stands before the last $".into()
                );
            }
        };
        Ok(self.add(Node::After(class)))
    }

    fn assertion(&mut self, look: Look) -> Result<Term, String> {
        let word = self.class(vec![('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')]);
        let newline = self.class(vec![('\n', '\n')]);
        let nodes = match look {
            Look::Start => vec![Node::Start],
            Look::End => vec![Node::End],
            Look::StartLF => vec![Node::Start, Node::After(newline)],
            Look::EndLF => vec![Node::End, Node::Char(newline, ANYTHING)],
            Look::WordAscii | Look::WordUnicode | Look::WordAsciiNegate | Look::WordUnicodeNegate => {
                let sides = vec![self.add(Node::After(word)), self.add(Node::Char(word, ANYTHING))];
                let either = self.or(sides.clone());
                let both = self.and(sides);
                let not_both = self.not(both);
                let boundary = self.and(vec![either, not_both]);
                return Ok(if matches!(look, Look::WordAscii | Look::WordUnicode) {
                    boundary
                } else {
                    self.not(boundary)
                });
            }
            _ => return Err(r"the only assertions are ^, $, \b, \B and look-arounds".into()),
        };
        let terms = nodes.into_iter().map(|node| self.add(node)).collect();
        Ok(self.or(terms))
    }

    /// `around` has the last character and the next. At the end of the text, the result is `NOTHING` or `ANYTHING`.
    /// `entered` has the loops that were entered since the last character.
    fn read(
        &mut self,
        term: Term,
        around: (Option<char>, Option<char>),
        entered: &mut Vec<usize>,
        work: &mut Work,
    ) -> Result<Term, String> {
        self.check(work)?;
        let when = |is_met, term| if is_met { term } else { NOTHING };
        let is_in = |class: usize, character: Option<char>| {
            let ranges = &self.classes[class];
            character.is_some_and(|c| ranges.get(ranges.partition_point(|range| range.1 < c)).is_some_and(|r| r.0 <= c))
        };
        Ok(match self.nodes[term].clone() {
            Node::Char(class, next) => when(is_in(class, around.1), next),
            Node::After(class) => when(is_in(class, around.0), ANYTHING),
            Node::Start => when(around.0.is_none(), ANYTHING),
            Node::End => when(around.1.is_none(), ANYTHING),
            Node::Not(inner) => self.read(inner, around, entered, work).map(|inner| self.not(inner))?,
            Node::Loop(index) if entered.contains(&index) => NOTHING,
            Node::Loop(index) => {
                work.spend(entered.len() / 8)?;
                entered.push(index);
                let rest = self.read(self.loops[index], around, entered, work)?;
                entered.pop();
                rest
            }
            Node::Or(parts) | Node::And(parts) => {
                let is_and = matches!(self.nodes[term], Node::And(_));
                let parts = parts.into_iter().map(|part| self.read(part, around, entered, work));
                let parts = parts.collect::<Result<_, _>>()?;
                let joined = self.join(parts, is_and);
                if let Node::Or(parts) | Node::And(parts) = &self.nodes[joined] {
                    work.spend(parts.len())?;
                }
                joined
            }
        })
    }

    fn unicode_class(&self, class: usize) -> ClassUnicode {
        ClassUnicode::new(self.classes[class].iter().map(|&(start, end)| ClassUnicodeRange::new(start, end)))
    }
}
