//! `unevaluatedProperties` and `unevaluatedItems`, which depend on the branches that a value takes.

use std::ptr;

use serde_json::Value;

use super::super::rule::{Id, Rule};
use super::Reader;

const MAX_ROUTES: usize = 256;
const MAX_DEPTH: usize = 64;

/// A value that meets `conditions` is evaluated by all of `schemas`.
#[derive(Clone, Default)]
struct Route<'a> {
    conditions: Vec<Id>,
    schemas: Vec<&'a Value>,
}

impl<'a> Reader<'a> {
    pub(super) fn unevaluated_properties(&mut self, values: &'a Value, schema: &'a Value) -> Result<Id, String> {
        let values = self.child(values, "")?;
        self.unevaluated(schema, "additionalProperties", |reader, schemas| {
            Ok(Rule::Members { keys: reader.keys_beyond(schemas)?, values })
        })
    }

    pub(super) fn unevaluated_items(&mut self, items: &'a Value, schema: &'a Value) -> Result<Id, String> {
        let items = self.child(items, "")?;
        self.unevaluated(schema, "items", |reader, schemas| {
            let keyword = if reader.draft_has("prefixItems") { "prefixItems" } else { "items" };
            let prefixes = schemas.iter().filter_map(|schema| schema[keyword].as_array());
            Ok(Rule::ItemsFrom(prefixes.map(Vec::len).max().unwrap_or(0), items))
        })
    }

    /// A schema under `catch_all` evaluates everything. Otherwise `rest` makes the rule for what is left.
    fn unevaluated(
        &mut self,
        schema: &'a Value,
        catch_all: &str,
        rest: impl Fn(&mut Self, &[&'a Value]) -> Result<Rule, String>,
    ) -> Result<Id, String> {
        let keyword = self.place.keyword;
        let mut options = Vec::new();
        let has = |other: &Value, keyword: &str| other[keyword].is_object() || other[keyword].is_boolean();
        for Route { mut conditions, schemas } in self.routes(schema, 0)? {
            let catches_all =
                |other: &&Value| has(other, catch_all) || (has(other, keyword) && !ptr::eq(*other, schema));
            if !schemas.iter().any(catches_all) {
                let rule = rest(self, &schemas)?;
                conditions.push(self.add(rule));
            }
            options.push(self.add(Rule::All(conditions)));
        }
        let narrow = self.add(Rule::Any(options));
        Ok(self.disputed(narrow))
    }

    fn routes(&mut self, schema: &'a Value, depth: usize) -> Result<Vec<Route<'a>>, String> {
        let mut routes = vec![Route { conditions: Vec::new(), schemas: vec![schema] }];
        for fork in self.forks(schema)? {
            let mut longer = Vec::new();
            for branch in fork {
                if depth == MAX_DEPTH {
                    return Err(format!("{} cannot be enforced over {MAX_DEPTH} levels of schemas", self.place));
                }
                let mut tails = vec![Route { conditions: branch.conditions, schemas: Vec::new() }];
                for schema in branch.schemas {
                    let inner = self.routes(schema, depth + 1)?;
                    tails = self.joined(&tails, &inner)?;
                }
                longer.extend(tails);
            }
            routes = self.joined(&routes, &longer)?;
        }
        Ok(routes)
    }

    /// Each fork has branches, of which a value takes one. Their schemas may have forks of their own.
    fn forks(&mut self, schema: &'a Value) -> Result<Vec<Vec<Route<'a>>>, String> {
        let list = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
        let mut always = Route { conditions: Vec::new(), schemas: list("allOf").collect() };
        if schema["$ref"].is_string() {
            always.schemas.push(self.reference(&schema["$ref"], schema)?.0);
        }
        let mut forks = vec![vec![always]];
        let branch = |condition, schemas| Route { conditions: vec![condition], schemas };
        for keyword in ["anyOf", "oneOf"].into_iter().filter(|keyword| schema[keyword].is_array()) {
            let mut branches = Vec::new();
            for (index, option) in list(keyword).enumerate() {
                let id = self.schema_at(option, &format!("{}/{keyword}/{index}", self.place.path))?;
                branches.push(branch(id, vec![option]));
            }
            forks.push(branches);
        }
        if !schema["if"].is_null() {
            let condition = self.sibling(schema, "if")?;
            let met = branch(condition, vec![&schema["if"], &schema["then"]]);
            forks.push(vec![met, branch(!condition, vec![&schema["else"]])]);
        }
        for (name, then) in schema["dependentSchemas"].as_object().into_iter().flatten() {
            self.work.spend_on(name)?;
            let present = self.add(Rule::Required(name.as_str().into()));
            forks.push(vec![branch(present, vec![then]), branch(!present, Vec::new())]);
        }
        Ok(forks)
    }

    fn joined(&mut self, heads: &[Route<'a>], tails: &[Route<'a>]) -> Result<Vec<Route<'a>>, String> {
        if heads.len() * tails.len() > MAX_ROUTES {
            return Err(format!("{} cannot be enforced over more than {MAX_ROUTES} alternatives", self.place));
        }
        let mut routes = Vec::new();
        for head in heads {
            for tail in tails {
                let conditions = [&head.conditions[..], &tail.conditions].concat();
                let schemas = [&head.schemas[..], &tail.schemas].concat();
                self.work.spend(16 + conditions.len() + schemas.len())?;
                routes.push(Route { conditions, schemas });
            }
        }
        Ok(routes)
    }
}
