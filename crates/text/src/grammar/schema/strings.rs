//! Strings, as lengths and plain patterns.

use serde_json::{Value, json};

use super::Rewriter;
use super::automaton::{Automaton, Term};
use super::cases::Case;
use super::facts::Sizes;
use super::pattern::Pattern;
use super::rule::{Id, Kinds, Rule};
use super::size::Work;

/// A key has one pattern for all its rules, in which each character up to `maxLength` is one more level of nesting.
const MAX_COUNTED_KEY: u64 = 64;
const MIN_HALVED_LENGTH: u64 = 32;
pub const ANY_KEY: &str = "^(?s:.*)$";

impl Rewriter<'_> {
    pub(super) fn write_string(&mut self, case: &Case) -> Result<Option<Value>, String> {
        let sizes = self.sizes(case, Kinds::STRING)?;
        let mut patterns = Vec::new();
        let mut formats = Vec::new();
        for (id, rule) in self.facts(case, Kinds::STRING)? {
            match &*rule {
                Rule::Format(_, Some(_)) => formats.push(id),
                Rule::Format(pattern, None) => formats.push(*pattern),
                Rule::Values(_, kinds) if !kinds.has(Kinds::STRING) => {}
                Rule::Pattern(_) | Rule::Values(..) => patterns.push(id),
                _ => {}
            }
        }
        let with_formats = self.string(sizes, &[&patterns[..], &formats].concat());
        // zod writes the exact rule as a pattern, at times beside a format that excludes it: a time without a zone.
        let has_pattern = patterns.iter().any(|&id| self.rules.place(id).keyword == "pattern" && id.is_positive());
        match with_formats {
            Ok(None) | Err(_) if has_pattern && !formats.is_empty() => self.string(sizes, &patterns),
            result => result,
        }
    }

    /// llguidance must find a string that fits all rules. Where it gives up, it gets an easier task.
    fn string(&mut self, mut sizes: Sizes, rules: &[Id]) -> Result<Option<Value>, String> {
        loop {
            let mut result = self.string_of(sizes, rules.chunks(1).collect());
            if result.is_err() && rules.len() > 1 {
                result = self.string_of(sizes, vec![rules]).or(result);
            }
            match sizes.most.map(|most| most / 2).filter(|&half| half >= MIN_HALVED_LENGTH.max(sizes.least)) {
                Some(half) if result.is_err() => sizes.most = Some(half),
                _ => return result,
            }
        }
    }

    /// Each group of rules becomes one keyword.
    fn string_of(&mut self, sizes: Sizes, groups: Vec<&[Id]>) -> Result<Option<Value>, String> {
        let mut schema = json!({"type": "string"});
        sizes.write(&mut schema, "minLength", "maxLength");
        let Some(&[origin, ..]) = groups.first().copied() else { return Ok(Some(schema)) };
        let mut parts = Vec::new();
        for group in groups {
            if let (Rule::Format(_, Some(name)), [_]) = (&*self.rules.get(group[0]), group) {
                parts.push(("format", name.to_string()));
            } else if let Some(plain) = self.plain(group)? {
                parts.push(("pattern", plain));
            } else {
                let term = self.term_of_all(group)?;
                let Some(pattern) = self.print(term, group[0])? else { return Ok(None) };
                parts.push(("pattern", pattern));
            }
        }
        match &parts[..] {
            [(keyword, text)] => schema[keyword] = text.as_str().into(),
            _ => schema["allOf"] = parts.into_iter().map(|(keyword, text)| json!({keyword: text})).collect(),
        }
        Ok(self.has_values(&schema, origin)?.then_some(schema))
    }

    /// The pattern as it is, if `rules` are one that llguidance takes.
    fn plain(&mut self, rules: &[Id]) -> Result<Option<String>, String> {
        let &[only] = rules else { return Ok(None) };
        let Rule::Pattern(Pattern { plain: Some(text), .. }) = &*self.rules.get(only) else { return Ok(None) };
        self.work.spend_on(text)?;
        Ok(only.is_positive().then(|| text.clone()))
    }

    /// One pattern for the strings that fit any of `cases`, if there are such.
    pub(super) fn key_pattern(&mut self, cases: &[Case]) -> Result<Option<String>, String> {
        let mut options = Vec::new();
        let mut last = Id::TRUE;
        for case in cases {
            let mut sizes = self.sizes(case, Kinds::STRING)?;
            let mut rules = Vec::new();
            for (id, rule) in self.facts(case, Kinds::STRING)? {
                match &*rule {
                    Rule::Format(pattern, _) => rules.push(*pattern),
                    Rule::Values(_, kinds) if !kinds.has(Kinds::STRING) => {}
                    Rule::Pattern(_) | Rule::Values(..) => rules.push(id),
                    _ => {}
                }
            }
            match (cases.len(), &rules[..], sizes.least, sizes.most) {
                (1, [], 0, None) => return Ok(Some(ANY_KEY.into())),
                (1, [], least, most) => {
                    return Ok(Some(format!(
                        "^(?s:.{{{least},{}}})$",
                        most.map_or(String::new(), |most| most.to_string())
                    )));
                }
                (1, _, 0, None) if let Some(plain) = self.plain(&rules)? => return Ok(Some(plain)),
                (.., Some(_)) => sizes.limit(MAX_COUNTED_KEY.max(sizes.least)),
                _ => {}
            }
            last = rules.first().or(case.facts.first()).copied().unwrap_or(last);
            let mut terms = vec![self.term_of_all(&rules)?];
            options.push(self.in_automaton(last, |automaton, work| {
                terms.push(automaton.at_least(sizes.least, work)?);
                if let Some(most) = sizes.most {
                    let longer = automaton.at_least(most.saturating_add(1), work)?;
                    terms.push(automaton.not(longer));
                }
                Ok(automaton.and(terms))
            })?);
        }
        let term = self.automaton.or(options);
        self.print(term, last)
    }

    fn print(&mut self, term: Term, origin: Id) -> Result<Option<String>, String> {
        self.in_automaton(origin, |automaton, work| automaton.print(term, work))
    }

    fn term_of_all(&mut self, rules: &[Id]) -> Result<Term, String> {
        let terms = rules.iter().map(|&id| self.term(id)).collect::<Result<_, _>>()?;
        Ok(self.automaton.and(terms))
    }

    pub(super) fn matches(&mut self, pattern: Id, text: &str) -> Result<bool, String> {
        let term = self.term(pattern)?;
        self.in_automaton(pattern, |automaton, work| automaton.matches(term, text, work))
    }

    pub(super) fn has_format(&mut self, name: &str, text: &str) -> Result<bool, String> {
        self.has_values(&json!({"type": "string", "format": name, "const": text}), Id::TRUE)
    }

    /// For a format, or for a pattern or a list of constants or the negation of one.
    fn term(&mut self, id: Id) -> Result<Term, String> {
        let rule = self.rules.get(id);
        if let Rule::Format(pattern, _) = *rule {
            return self.term(pattern);
        }
        self.in_automaton(id, |automaton, work| {
            let term = match &*rule {
                Rule::Pattern(pattern) => automaton.search(id, &pattern.tree, work)?,
                Rule::Values(values, _) => {
                    let texts = values.iter().filter_map(Value::as_str);
                    let terms = texts.map(|text| automaton.exactly(text, work)).collect::<Result<_, _>>()?;
                    automaton.or(terms)
                }
                _ => unreachable!("no other rule is asked for"),
            };
            Ok(if id.is_positive() { term } else { automaton.not(term) })
        })
    }

    fn in_automaton<T>(
        &mut self,
        at: Id,
        job: impl FnOnce(&mut Automaton, &mut Work) -> Result<T, String>,
    ) -> Result<T, String> {
        job(&mut self.automaton, self.work).map_err(|reason| self.refusal(at, &reason))
    }
}
