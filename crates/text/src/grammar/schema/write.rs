//! Writes goals as schemas. Objects, arrays and whatever is long stand in `$defs`, once each.

use std::collections::HashMap;

use indexmap::IndexSet;
use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Map, Value, json};

use super::cases::Case;
use super::rule::{Goal, Id, Kinds, Rule};
use super::{Rewriter, numbers};

const MAX_INLINE_BYTES: usize = 120;
/// What it takes llguidance to set up a compilation.
const TRIAL_STEPS: usize = 1000;
const MAX_REASON_BYTES: usize = 120;

#[derive(Default)]
pub struct Written {
    goals: HashMap<Goal, Progress>,
    definitions: Vec<Value>,
    by_text: HashMap<String, usize>,
    trials: HashMap<String, bool>,
}

enum Progress {
    /// With its place among the definitions, if it has referred to itself.
    Begun(Option<usize>),
    Done(Option<Value>),
}

fn reference(index: usize) -> Value {
    json!({"$ref": format!("#/$defs/{index}")})
}

impl Rewriter<'_> {
    pub(super) fn write_document(mut self, goal: &[Id]) -> Result<Value, String> {
        let Some(mut schema) = self.write_in_place(goal)? else { return Err(self.contradiction(goal)?) };
        if schema == true {
            schema = json!({});
        }
        let definitions = self.written.definitions.into_iter().enumerate();
        schema["$defs"] = definitions.map(|(index, schema)| (index.to_string(), schema)).collect::<Map<_, _>>().into();
        Ok(schema)
    }

    /// `None` if no value is left.
    pub(super) fn write(&mut self, goal: &[Id]) -> Result<Option<Value>, String> {
        self.work.spend(32 + goal.len())?;
        let Written { goals, definitions, .. } = &mut self.written;
        match goals.get_mut(goal) {
            Some(Progress::Done(schema)) => return Ok(schema.clone()),
            Some(Progress::Begun(index)) => {
                let index = index.get_or_insert_with(|| {
                    definitions.push(false.into());
                    definitions.len() - 1
                });
                return Ok(Some(reference(*index)));
            }
            None => _ = goals.insert(goal.into(), Progress::Begun(None)),
        }
        let schema = self.deeper(goal.first().copied().unwrap_or(Id::TRUE), |this| this.write_in_place(goal))?;
        let schema = schema.map(|schema| self.define(goal, schema)).transpose()?;
        self.written.goals.insert(goal.into(), Progress::Done(schema.clone()));
        Ok(schema)
    }

    fn define(&mut self, goal: &[Id], schema: Value) -> Result<Value, String> {
        let text = schema.to_string();
        let Written { goals, definitions, by_text, .. } = &mut self.written;
        if let Some(&Progress::Begun(Some(index))) = goals.get(goal) {
            definitions[index] = schema;
            return Ok(reference(index));
        }
        if text.len() <= MAX_INLINE_BYTES && schema["type"] != "object" && schema["type"] != "array" {
            return Ok(schema);
        }
        if !by_text.contains_key(&text) {
            by_text.insert(text.clone(), definitions.len());
            definitions.push(schema);
        }
        Ok(reference(by_text[&text]))
    }

    fn write_in_place(&mut self, goal: &[Id]) -> Result<Option<Value>, String> {
        let cases = self.cases(goal)?;
        if cases.iter().any(|case| case.kinds == Kinds::ALL && case.facts.is_empty()) {
            return Ok(Some(true.into()));
        }
        let mut constants = IndexSet::new();
        let mut options = IndexSet::new();
        let mut covered = Kinds::NONE;
        for case in cases.iter().filter(|case| case.unenforced.is_none()) {
            for kind in case.kinds.each() {
                let (named, others) = match self.constants(case, kind, usize::MAX)? {
                    Some(named) => (named, Vec::new()),
                    None => (Vec::new(), self.write_kind(case, kind)?),
                };
                covered = if named.is_empty() && others.is_empty() { covered } else { covered | kind };
                if let Some(inexact) = named.iter().find(|constant| !numbers::is_exact(constant)) {
                    let reason = format!("{inexact} has more digits than a 64-bit float holds");
                    let is_list = |id: &&Id| matches!(*self.rules.get(**id), Rule::Values(..));
                    return Err(self.refusal(*case.facts.iter().find(is_list).unwrap_or(&Id::TRUE), &reason));
                }
                named.iter().chain(&others).try_for_each(|part| self.work.spend_on_written(part.to_string().len()))?;
                constants.extend(named);
                options.extend(others);
            }
        }
        // A case that cannot be enforced is left out only if values of its kind remain.
        if let Some(id) = cases.iter().find_map(|case| case.unenforced.filter(|_| !covered.has(case.kinds))) {
            return Err(self.refusal(id, "`not`, `oneOf` or `if` needs a value that breaks it"));
        }
        let constants = (!constants.is_empty()).then(|| json!({"enum": Vec::from_iter(constants)}));
        let mut options: Vec<Value> = options.into_iter().chain(constants).collect();
        Ok(if options.len() > 1 {
            Some(Value::Object(Map::from_iter([("anyOf".into(), options.into())])))
        } else {
            options.pop()
        })
    }

    fn write_kind(&mut self, case: &Case, kind: Kinds) -> Result<Vec<Value>, String> {
        match kind {
            Kinds::NUMBER => self.write_numbers(case),
            Kinds::STRING => Ok(self.write_string(case)?.into_iter().collect()),
            Kinds::ARRAY => self.write_arrays(case),
            _ => self.write_objects(case),
        }
    }

    /// Asks llguidance whether a schema for scalars has any value. It would refuse a whole grammar for one without.
    pub(super) fn has_values(&mut self, schema: &Value, origin: Id) -> Result<bool, String> {
        let text = schema.to_string();
        self.work.spend_on(&text)?;
        if let Some(&known) = self.written.trials.get(&text) {
            return Ok(known);
        }
        self.work.spend(TRIAL_STEPS + 8 * text.len())?;
        let builder = GrammarBuilder::new(None, ParserLimits::default());
        let has_values = match JsonCompileOptions::default().json_to_llg(builder, schema.clone()) {
            Ok(_) => true,
            Err(error) if error.to_string().starts_with("Unsatisfiable schema") => false,
            Err(error) => {
                let reason = error.to_string();
                let reason = reason.split(':').next().unwrap_or_default();
                let reason = format!("it is too complex ({})", &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)]);
                return Err(self.refusal(origin, &reason));
            }
        };
        self.written.trials.insert(text, has_values);
        Ok(has_values)
    }

    /// Says where `goal`, which has no value, contradicts itself.
    fn contradiction(&mut self, goal: &[Id]) -> Result<String, String> {
        let case = self.plain_case(goal)?;
        if case.kinds == Kinds::OBJECT {
            for (name, inner) in self.required_goals(&case)? {
                if self.write(&inner)?.is_none() {
                    let name = &name[..name.floor_char_boundary(MAX_REASON_BYTES)];
                    return match inner.iter().find(|&&id| id != Id::FALSE).filter(|_| !inner.contains(&Id::FALSE)) {
                        Some(&at) => self.deeper(at, |this| this.contradiction(&inner)),
                        None => Ok(format!("no value is valid: the property {name:?} is both required and forbidden")),
                    };
                }
            }
        }
        let at = goal.first().copied().unwrap_or(Id::TRUE);
        let rule = self.rules.get(at);
        let parts = if let Rule::All(parts) = &*rule { &parts[..] } else { &[] };
        let keyword = |part: &Id| match self.rules.place(*part).keyword {
            "" if part.is_positive() => "`$ref`".into(),
            "" => "`not`".into(),
            keyword => format!("`{keyword}`"),
        };
        let keywords = Vec::from_iter(parts.iter().map(keyword)).join(", ");
        let keywords = if keywords.is_empty() { keywords } else { format!(", with its {keywords}") };
        Ok(format!("no value is valid under {}{keywords}", self.rules.place(at)))
    }
}
