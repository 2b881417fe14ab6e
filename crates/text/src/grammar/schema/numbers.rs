//! Numbers, as ranges whose bounds llguidance gets right.

use serde_json::{Value, json};

use super::Rewriter;
use super::bounds::{Bound, MAX_EXACT, MAX_STEP_DIGITS, Step};
use super::cases::Case;
use super::rule::{Id, Kinds, Rule};

/// llguidance holds a bound's whole part in an `i64`.
const MAX_BOUND: f64 = 9e18;
/// A range of up to this many multiples may be written as a list.
const MAX_LISTED: i128 = 1000;

fn to_json(number: f64) -> Value {
    if number.fract() == 0.0 { json!(number as i64) } else { json!(number) }
}

/// Whether llguidance, which reads it as an `f64`, writes the same constant.
pub fn is_exact(constant: &Value) -> bool {
    let text = constant.to_string();
    let is_written = |number: f64| number.abs() <= MAX_BOUND && number.to_string() == text;
    constant.as_f64().is_none_or(|number| number.abs() < MAX_EXACT || is_written(number))
}

#[derive(Clone, Copy, Default)]
struct Range {
    lower: Option<Bound>,
    upper: Option<Bound>,
}

impl Range {
    fn within(mut self, bound: Bound) -> Self {
        let side = if bound.is_upper { &mut self.upper } else { &mut self.lower };
        if side.is_none_or(|known| !bound.allows(known.value)) {
            *side = Some(bound);
        }
        self
    }

    fn is_empty(self) -> bool {
        self.lower
            .zip(self.upper)
            .is_some_and(|(lower, upper)| !lower.allows(upper.value) || !upper.allows(lower.value))
    }

    fn whole(self) -> Self {
        Self { lower: self.lower.map(Bound::whole), upper: self.upper.map(Bound::whole) }
    }

    fn for_llguidance(mut self) -> Self {
        if self.lower.iter().chain(&self.upper).any(|bound| bound.value.abs() > 1e17) {
            for (value, is_upper) in [(-MAX_BOUND, false), (MAX_BOUND, true)] {
                self = self.within(Bound { value, is_upper, is_exclusive: false });
            }
        }
        // It lets in an excluded whole number where the other bound is less than 1 further from 0.
        if let (Some(lower), Some(upper)) = (&mut self.lower, &mut self.upper) {
            let width = upper.value - lower.value;
            let (near, inward) = if upper.value > 0.0 { (lower, 1.0) } else { (upper, -1.0) };
            if near.is_exclusive && near.value.fract() == 0.0 && width > 0.0 && width < 1.0 {
                near.value += inward * (width / 2.0).min(1e-9_f64.max(near.value.abs() * 2.0 * f64::EPSILON));
            }
        }
        self
    }
}

#[derive(Default)]
struct Numbers {
    range: Range,
    step: Option<(Step, Id)>,
    forbidden_steps: Vec<(Step, Id)>,
    forbidden: Vec<f64>,
}

impl Rewriter<'_> {
    fn numbers(&mut self, case: &Case) -> Result<Numbers, String> {
        let mut numbers = Numbers::default();
        for (id, rule) in self.facts(case, Kinds::NUMBER)? {
            match (&*rule, id.is_positive()) {
                (Rule::Bound(bound), true) => numbers.range = numbers.range.within(*bound),
                (Rule::Bound(bound), false) => numbers.range = numbers.range.within(bound.opposite()),
                (Rule::MultipleOf(step), true) => {
                    let step = numbers.step.map_or(Some(*step), |(known, _)| known.least_common_multiple(*step));
                    numbers.step = Some((step.ok_or_else(|| self.refusal(id, "it is too large"))?, id));
                }
                (Rule::MultipleOf(step), false) => numbers.forbidden_steps.push((*step, id)),
                (Rule::Values(values, _), false) => {
                    self.work.spend(values.len())?;
                    numbers.forbidden.extend(values.iter().filter_map(Value::as_f64));
                }
                _ => {}
            }
        }
        if numbers.step.is_some_and(|(step, _)| step.is_multiple_of(Step::ONE)) {
            numbers.range = numbers.range.whole();
        }
        Ok(numbers)
    }

    pub(super) fn may_be_number(&mut self, case: &Case) -> Result<bool, String> {
        let Numbers { range, step, forbidden_steps, .. } = self.numbers(case)?;
        let is_forbidden = |(step, _): (Step, Id)| forbidden_steps.iter().any(|(other, _)| step.is_multiple_of(*other));
        Ok(!range.is_empty() && !step.is_some_and(is_forbidden))
    }

    /// All the case's numbers, if they are the multiples in a short range.
    pub(super) fn listed_numbers(&mut self, case: &Case) -> Result<Option<Vec<Value>>, String> {
        let Numbers { range: Range { lower: Some(lower), upper: Some(upper) }, step: Some((step, _)), .. } =
            self.numbers(case)?
        else {
            return Ok(None);
        };
        let first = (lower.value / step.value()).floor();
        let last = (upper.value / step.value()).ceil();
        if last - first > MAX_LISTED as f64 || lower.value.abs().max(upper.value.abs()) >= MAX_EXACT {
            return Ok(None);
        }
        let mut listed = Vec::new();
        for value in (first as i128..=last as i128).map(|factor| to_json(step.times(factor))) {
            self.work.spend(16 * case.facts.len())?;
            if case.facts.iter().try_fold(true, |all, &fact| self.holds(fact, &value).map(|holds| all && holds))? {
                listed.push(value);
            }
        }
        Ok(Some(listed))
    }

    pub(super) fn write_numbers(&mut self, case: &Case) -> Result<Vec<Value>, String> {
        let Numbers { mut range, step, forbidden_steps, mut forbidden } = self.numbers(case)?;
        if let Some((_, id)) = forbidden_steps.first() {
            let reason =
                format!("multiples can be ruled out only from a range of at most {MAX_LISTED} other multiples");
            let listed = self.listed_numbers(case)?.ok_or_else(|| self.refusal(*id, &reason))?;
            return Ok(if listed.is_empty() { Vec::new() } else { vec![json!({"enum": listed})] });
        }
        let is_whole = step.is_some_and(|(step, _)| step.is_multiple_of(Step::ONE));
        let mut ranges = Vec::new();
        forbidden.sort_by(f64::total_cmp);
        for value in forbidden {
            ranges.push(range.within(Bound { value, is_upper: true, is_exclusive: true }));
            range = range.within(Bound { value, is_upper: false, is_exclusive: true });
        }
        ranges.push(range);

        let mut schemas = Vec::new();
        for range in ranges.into_iter().map(|range| if is_whole { range.whole() } else { range }.for_llguidance()) {
            self.work.spend(16)?;
            if range.is_empty() {
                continue;
            }
            let mut schema = json!({"type": if is_whole { "integer" } else { "number" }});
            for bound in range.lower.into_iter().chain(range.upper) {
                let keywords = [["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]];
                schema[keywords[usize::from(bound.is_upper)][usize::from(bound.is_exclusive)]] = to_json(bound.value);
            }
            if let Some((step, id)) = step.filter(|(step, _)| *step != Step::ONE) {
                let too_long = || self.refusal(id, &format!("it has more than {MAX_STEP_DIGITS} digits"));
                schema["multipleOf"] = to_json(step.readable().ok_or_else(too_long)?);
                if !self.has_values(&schema, id)? {
                    continue;
                }
            }
            schemas.push(schema);
        }
        Ok(schemas)
    }
}
