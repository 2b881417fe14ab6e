//! Resolves the logic of rules into cases. A value that fits any case of a goal is valid.

use std::collections::{HashSet, VecDeque};
use std::rc::Rc;

use serde_json::Value;

use super::Rewriter;
use super::rule::{Id, Kinds, Rule};

/// Beyond one for each rule, which a long `anyOf` needs.
const MAX_CASES: usize = 1024;
/// How many properties are tried as the one that tells a `oneOf`'s objects apart.
const MAX_TAGS: usize = 8;

#[derive(Clone)]
pub struct Case {
    pub kinds: Kinds,
    /// Rules with no logic left in them, in the schema's order.
    pub facts: Vec<Id>,
    /// A negation that the case depends on, and that no grammar can enforce.
    pub unenforced: Option<Id>,
    choices: VecDeque<Id>,
    /// These come last, when it is known what else the value must be.
    negations: VecDeque<Id>,
}

impl Rewriter<'_> {
    pub(super) fn cases(&mut self, goal: &[Id]) -> Result<Rc<[Case]>, String> {
        self.work.spend(8 + goal.len())?;
        if let Some(Some(known)) = self.cases.get(goal) {
            return Ok(Rc::clone(known));
        }
        self.cases.insert(goal.into(), None);
        let mut found = Vec::new();
        let case = self.plain_case(goal)?;
        self.solve(case, &mut found)?;
        let found: Rc<[Case]> = found.into();
        self.cases.insert(goal.into(), Some(Rc::clone(&found)));
        Ok(found)
    }

    /// What `goal` demands before any choice is made.
    pub(super) fn plain_case(&mut self, goal: &[Id]) -> Result<Case, String> {
        let anything = Case {
            kinds: Kinds::ALL,
            facts: Vec::new(),
            unenforced: None,
            choices: VecDeque::new(),
            negations: VecDeque::new(),
        };
        self.with(&anything, goal)
    }

    /// A goal that is met again while its cases are sought may have values.
    pub(super) fn may_be_met(&mut self, goal: &[Id]) -> Result<bool, String> {
        Ok(matches!(self.cases.get(goal), Some(None)) || !self.cases(goal)?.is_empty())
    }

    pub(super) fn with(&mut self, case: &Case, rules: &[Id]) -> Result<Case, String> {
        self.work.spend(8 + (case.facts.len() + case.choices.len() + case.negations.len()) / 2)?;
        let mut case = case.clone();
        rules.iter().try_for_each(|&id| self.assume(&mut case, id))?;
        Ok(case)
    }

    fn assume(&mut self, case: &mut Case, id: Id) -> Result<(), String> {
        self.deeper(id, |this| {
            let rule = this.rules.get(id);
            let is_positive = id.is_positive();
            match (&*rule, is_positive) {
                (Rule::All(parts), true) => parts.iter().try_for_each(|&part| this.assume(case, part))?,
                (Rule::Any(parts), false) => parts.iter().try_for_each(|&part| this.assume(case, !part))?,
                (Rule::All(parts), false) | (Rule::Any(parts) | Rule::One(parts), true) if parts.len() <= 1 => {
                    match parts.first() {
                        Some(only) => this.assume(case, only.negated_if(!is_positive))?,
                        None => case.kinds = Kinds::NONE,
                    }
                }
                (Rule::Any(_) | Rule::One(_), _) => case.choices.push_back(id),
                (Rule::All(_) | Rule::ItemsFrom(..) | Rule::Members { .. }, false) => {
                    case.kinds = case.kinds & rule.subject();
                    case.negations.push_back(id);
                }
                (Rule::Between { narrow, wide }, _) => this.assume(case, if is_positive { *narrow } else { !*wide })?,
                (Rule::Kinds(kinds), _) => case.kinds = case.kinds & if is_positive { *kinds } else { !*kinds },
                (Rule::Listed, false) => case.kinds = Kinds::NONE,
                (Rule::Values(_, kinds), true) => {
                    case.kinds = case.kinds & *kinds;
                    case.facts.push(id);
                }
                (_, true) => case.facts.push(id),
                (_, false) => {
                    case.kinds = case.kinds & rule.subject();
                    match *rule {
                        Rule::Unique | Rule::Format(..) => case.unenforced = Some(id),
                        _ => case.facts.push(id),
                    }
                }
            }
            Ok(())
        })
    }

    /// Adds to `found` the cases that `case` splits into.
    pub(super) fn solve(&mut self, mut case: Case, found: &mut Vec<Case>) -> Result<(), String> {
        case.kinds = self.possible_kinds(&case)?;
        if case.kinds == Kinds::NONE {
            return Ok(());
        }
        if let Some(choice) = case.choices.pop_front() {
            self.deeper(choice, |this| this.choose(&case, choice, found))?;
            if found.len() > MAX_CASES + self.rules.count() {
                return Err(self.refusal(choice, "with the keywords around it, it makes too many alternatives"));
            }
        } else if let Some(negation) = case.negations.pop_front() {
            for kinds in case.kinds.each() {
                self.deeper(negation, |this| this.negate(&Case { kinds, ..case.clone() }, negation, found))?;
            }
        } else {
            found.push(case);
        }
        Ok(())
    }

    fn choose(&mut self, case: &Case, choice: Id, found: &mut Vec<Case>) -> Result<(), String> {
        let rule = self.rules.get(choice);
        let (Rule::Any(options) | Rule::One(options)) = &*rule else { unreachable!("only these are choices") };
        let is_exclusive = matches!(*rule, Rule::One(_)) && !self.are_told_apart(options, case.kinds)?;
        let mut take = |this: &mut Self, rules: &[Id]| this.with(case, rules).and_then(|case| this.solve(case, found));
        let negated: Vec<Id> = options.iter().map(|&option| !option).collect();
        if !choice.is_positive() {
            take(self, &negated)?;
        }
        for (index, &option) in options.iter().enumerate() {
            match (choice.is_positive(), is_exclusive) {
                (true, false) => take(self, &[option])?,
                (true, true) => take(self, &[&[option], &negated[..index], &negated[index + 1..]].concat())?,
                (false, true) => options[..index].iter().try_for_each(|&other| take(self, &[other, option]))?,
                (false, false) => {}
            }
        }
        Ok(())
    }

    /// Whether each option has constants of its own, as its value or as a required property.
    /// No option of such a `oneOf` needs to rule out the others, which would take the square of their number.
    fn are_told_apart(&mut self, options: &[Id], kinds: Kinds) -> Result<bool, String> {
        let options = options.iter().map(|&option| self.implied(option)).collect::<Result<Vec<_>, _>>()?;
        if self.have_own_constants(&options)? {
            return Ok(true);
        }
        let is_object = |rule: &Rc<Rule>| matches!(**rule, Rule::Kinds(Kinds::OBJECT));
        if kinds != Kinds::OBJECT && !options.iter().all(|rules| rules.iter().any(is_object)) {
            return Ok(false);
        }
        let mut tried = 0;
        for rule in options.first().into_iter().flatten() {
            let Rule::Property(tag, values) = &**rule else { continue };
            if tried == MAX_TAGS || !self.implied(*values)?.iter().any(|rule| matches!(**rule, Rule::Values(..))) {
                continue;
            }
            tried += 1;
            let tags =
                options.iter().map(|rules| self.implied_of_required(rules, tag)).collect::<Result<Vec<_>, _>>()?;
            if self.have_own_constants(&tags)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn have_own_constants(&mut self, options: &[Vec<Rc<Rule>>]) -> Result<bool, String> {
        let mut seen: HashSet<&Value> = HashSet::new();
        for rules in options {
            let constants =
                rules.iter().find_map(|rule| if let Rule::Values(all, _) = &**rule { Some(all) } else { None });
            let Some(constants) = constants else { return Ok(false) };
            for constant in constants {
                self.work.spend_on(constant.as_str().unwrap_or_default())?;
                if !seen.insert(constant) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Rules that every value follows if a validator finds it valid under `id`.
    fn implied(&mut self, id: Id) -> Result<Vec<Rc<Rule>>, String> {
        self.deeper(id, |this| {
            let rule = this.rules.get(id);
            match &*rule {
                _ if !id.is_positive() => Ok(Vec::new()),
                Rule::All(parts) => {
                    let parts = parts.iter().map(|&part| this.implied(part)).collect::<Result<Vec<_>, _>>()?.concat();
                    this.work.spend(parts.len() / 4)?;
                    Ok(parts)
                }
                Rule::Between { wide, .. } => this.implied(*wide),
                _ => Ok(vec![rule]),
            }
        })
    }

    fn implied_of_required(&mut self, rules: &[Rc<Rule>], name: &str) -> Result<Vec<Rc<Rule>>, String> {
        let is_required = rules.iter().any(|rule| matches!(&**rule, Rule::Required(key) if **key == *name));
        let values = rules.iter().find_map(|rule| match &**rule {
            Rule::Property(key, values) if is_required && **key == *name => Some(*values),
            _ => None,
        });
        self.implied(values.unwrap_or(Id::TRUE))
    }
}
