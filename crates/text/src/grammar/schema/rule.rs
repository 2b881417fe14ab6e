//! What a schema says, in fewer forms than JSON Schema has keywords.

use std::fmt;
use std::ops::{BitAnd, BitOr, Not};
use std::rc::Rc;

use indexmap::IndexSet;
use serde_json::Value;

use super::bounds::{Bound, Step};
use super::pattern::Pattern;

/// The end of a path is what a message shows of it.
const MAX_PATH_BYTES: usize = 160;

/// A rule or its negation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u32);

impl Id {
    pub const TRUE: Self = Self(0);
    pub const FALSE: Self = Self(1);

    pub fn is_positive(self) -> bool {
        self.0 & 1 == 0
    }

    pub fn negated_if(self, negated: bool) -> Self {
        if negated { !self } else { self }
    }

    fn index(self) -> usize {
        self.0 as usize / 2
    }
}

impl Not for Id {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// The rules that one value must follow.
pub type Goal = Vec<Id>;

/// Each rule stands in a goal once, so that a schema which refers to itself leads to a goal that is known.
pub fn extend(goal: &mut Goal, id: Id) {
    if id != Id::TRUE && !goal.contains(&id) {
        goal.push(id);
    }
}

/// A set of JSON's types.
#[derive(Clone, Copy, PartialEq)]
pub struct Kinds(u8);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const NUMBER: Self = Self(4);
    pub const STRING: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    pub const ALL: Self = Self(63);

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(_) => Self::NUMBER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn has(self, kind: Self) -> bool {
        self & kind != Self::NONE
    }

    pub fn each(self) -> impl Iterator<Item = Self> {
        (0..6).map(|bit| Self(1 << bit)).filter(move |&kind| self.has(kind))
    }
}

impl BitAnd for Kinds {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Not for Kinds {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0) & Self::ALL
    }
}

pub enum Rule {
    All(Vec<Id>),
    Any(Vec<Id>),
    One(Vec<Id>),
    /// Where validators differ, or the exact rule has no grammar: all that follows `narrow` is valid, and all that is
    /// valid follows `wide`. So its negation is that of `wide`.
    Between {
        narrow: Id,
        wide: Id,
    },
    Kinds(Kinds),
    /// Scalars only, with whole numbers as integers.
    Values(IndexSet<Value>, Kinds),

    // Each of the rest is about one kind, and holds for all values of the others.
    Bound(Bound),
    MultipleOf(Step),
    /// Of a string, an array or an object.
    MinSize(Kinds, u64),
    MaxSize(Kinds, u64),
    Pattern(Pattern),
    /// A pattern, and the name of llguidance's own format if that allows more. A key can have only the pattern.
    Format(Id, Option<&'static str>),
    Item(usize, Id),
    ItemsFrom(usize, Id),
    Unique,
    Required(Rc<str>),
    Property(Rc<str>, Id),
    /// Each key that follows `keys` has a value that follows `values`.
    Members {
        keys: Id,
        values: Id,
    },
    /// Always holds. It notes that the schema lists its properties.
    Listed,
}

impl Rule {
    pub fn values(values: impl IntoIterator<Item = Value>) -> Self {
        let whole = |value: Value| match value.as_f64() {
            Some(number) if value.is_f64() && number.fract() == 0.0 && number.abs() < 9e18 => (number as i64).into(),
            _ => value,
        };
        let values: IndexSet<Value> = values.into_iter().map(whole).collect();
        let kinds = values.iter().fold(Kinds::NONE, |kinds, value| kinds | Kinds::of(value));
        Self::Values(values, kinds)
    }

    /// The kinds of value that can break the rule.
    pub fn subject(&self) -> Kinds {
        match self {
            Self::All(_) | Self::Any(_) | Self::One(_) | Self::Between { .. } | Self::Kinds(_) | Self::Values(..) => {
                Kinds::ALL
            }
            Self::Bound(_) | Self::MultipleOf(_) => Kinds::NUMBER,
            Self::MinSize(kind, _) | Self::MaxSize(kind, _) => *kind,
            Self::Pattern(_) | Self::Format(..) => Kinds::STRING,
            Self::Item(..) | Self::ItemsFrom(..) | Self::Unique => Kinds::ARRAY,
            Self::Required(_) | Self::Property(..) | Self::Members { .. } | Self::Listed => Kinds::OBJECT,
        }
    }
}

/// Where in the schema a rule comes from.
#[derive(Clone)]
pub struct Place {
    pub path: Rc<str>,
    /// Empty for a whole schema.
    pub keyword: &'static str,
}

impl Place {
    pub fn schema(path: &str) -> Self {
        let start = path.ceil_char_boundary(path.len().saturating_sub(MAX_PATH_BYTES));
        Self { path: format!("{}{}", if start > 0 { "…" } else { "" }, &path[start..]).into(), keyword: "" }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.keyword {
            "" => write!(formatter, "the schema at {}", self.path),
            keyword => write!(formatter, "`{keyword}` at {}", self.path),
        }
    }
}

pub struct Rules(Vec<(Rc<Rule>, Place)>);

impl Rules {
    pub fn new() -> Self {
        Self(vec![(Rc::new(Rule::All(Vec::new())), Place::schema("#"))])
    }

    pub fn add_at(&mut self, rule: Rule, place: Place) -> Id {
        self.0.push((Rc::new(rule), place));
        Id(2 * (self.0.len() as u32 - 1))
    }

    /// Adds a rule that follows from `origin`.
    pub fn add(&mut self, rule: Rule, origin: Id) -> Id {
        self.add_at(rule, self.place(origin).clone())
    }

    pub fn replace(&mut self, id: Id, rule: Rule) {
        self.0[id.index()].0 = Rc::new(rule);
    }

    /// The rule itself, whether or not `id` negates it.
    pub fn get(&self, id: Id) -> Rc<Rule> {
        Rc::clone(&self.0[id.index()].0)
    }

    pub fn place(&self, id: Id) -> &Place {
        &self.0[id.index()].1
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}
