//! Reads the keywords of drafts 4 to 2020-12 into rules. Other keywords are notes.

mod containers;
mod scalars;
mod unevaluated;

use std::collections::HashMap;
use std::ptr;

use serde_json::Value;

use super::references::References;
use super::rule::{Id, Kinds, Place, Rule, Rules};
use super::size::Work;

const MAX_QUOTED_BYTES: usize = 80;

/// Turns a keyword's value into a rule. The last argument is the schema that has the keyword.
type Keyword<'a> = fn(&mut Reader<'a>, &'a Value, &'a Value) -> Result<Id, String>;

pub fn read<'a>(document: &'a Value, work: &'a mut Work) -> Result<(Rules, Id), String> {
    let uri = document["$schema"].as_str().unwrap_or_default();
    let drafts = [("draft-04", 4), ("draft-06", 6), ("draft-07", 7), ("2019-09", 2019)];
    let draft = drafts.into_iter().find(|(name, _)| uri.contains(name)).map_or(2020, |(_, draft)| draft);
    let mut reader = Reader {
        references: References::new(document, if draft == 4 { "id" } else { "$id" }),
        draft,
        work,
        rules: Rules::new(),
        ids: HashMap::new(),
        patterns: HashMap::new(),
        unread: Vec::new(),
        place: Place::schema("#"),
    };
    let root = reader.schema_at(document, "#")?;
    while let Some((schema, id)) = reader.unread.pop() {
        reader.read_keywords(schema, id)?;
    }
    Ok((reader.rules, root))
}

struct Reader<'a> {
    references: References<'a>,
    draft: u32,
    work: &'a mut Work,
    rules: Rules,
    ids: HashMap<*const Value, Id>,
    patterns: HashMap<String, Id>,
    /// A schema has its id before it is read, since it may refer to itself.
    unread: Vec<(&'a Value, Id)>,
    /// The keyword that is being read.
    place: Place,
}

impl<'a> Reader<'a> {
    const KEYWORDS: [(&'static str, Keyword<'a>); 39] = [
        ("$ref", |reader, value, schema| reader.reference(value, schema).map(|(_, id)| id)),
        ("$dynamicRef", Self::dynamic_reference),
        ("$recursiveRef", Self::dynamic_reference),
        ("allOf", |reader, value, _| reader.combine(value, Rule::All)),
        ("anyOf", |reader, value, _| reader.combine(value, Rule::Any)),
        ("oneOf", |reader, value, _| reader.combine(value, Rule::One)),
        ("not", |reader, value, _| Ok(!reader.child(value, "")?)),
        ("if", Self::condition),
        ("type", Self::types),
        ("const", |reader, value, _| Ok(reader.constants(std::slice::from_ref(value)))),
        ("enum", |reader, value, _| Ok(reader.constants(reader.list(value)?))),
        ("minimum", Self::bound),
        ("maximum", Self::bound),
        ("exclusiveMinimum", Self::bound),
        ("exclusiveMaximum", Self::bound),
        ("multipleOf", Self::multiple_of),
        ("minLength", |reader, value, _| reader.size(value, Kinds::STRING, Rule::MinSize)),
        ("maxLength", |reader, value, _| reader.size(value, Kinds::STRING, Rule::MaxSize)),
        ("pattern", |reader, value, _| reader.pattern(reader.text(value)?)),
        ("format", Self::format),
        ("minItems", |reader, value, _| reader.size(value, Kinds::ARRAY, Rule::MinSize)),
        ("maxItems", |reader, value, _| reader.size(value, Kinds::ARRAY, Rule::MaxSize)),
        ("prefixItems", Self::prefix_items),
        ("items", Self::items),
        ("additionalItems", Self::additional_items),
        ("unevaluatedItems", Self::unevaluated_items),
        ("contains", Self::contains),
        ("uniqueItems", Self::unique_items),
        ("minProperties", |reader, value, _| reader.size(value, Kinds::OBJECT, Rule::MinSize)),
        ("maxProperties", |reader, value, _| reader.size(value, Kinds::OBJECT, Rule::MaxSize)),
        ("properties", Self::properties),
        ("required", Self::required),
        ("patternProperties", Self::pattern_properties),
        ("additionalProperties", Self::additional_properties),
        ("unevaluatedProperties", Self::unevaluated_properties),
        ("propertyNames", Self::property_names),
        ("dependencies", Self::dependencies),
        ("dependentRequired", Self::dependencies),
        ("dependentSchemas", Self::dependencies),
    ];

    fn read_keywords(&mut self, schema: &'a Value, id: Id) -> Result<(), String> {
        self.place = self.rules.place(id).clone();
        let mut parts = Vec::new();
        let mut reference = None;
        for (name, value) in self.map(schema)? {
            let Some((keyword, read)) = Self::KEYWORDS.into_iter().find(|(keyword, _)| keyword == name) else {
                continue;
            };
            // Some libraries write null for each keyword that is not set.
            if value.is_null() && keyword != "const" {
                continue;
            }
            self.place.keyword = keyword;
            let mut part = read(self, value, schema)?;
            if !self.draft_has(keyword) {
                part = self.disputed(part);
            }
            reference = if keyword == "$ref" { Some(part) } else { reference };
            parts.push(part);
        }
        parts.retain(|&part| part != Id::TRUE);
        let rule = match reference {
            // These drafts ignore what stands beside a reference.
            Some(wide) if self.draft <= 7 => Rule::Between { narrow: self.add(Rule::All(parts)), wide },
            _ => Rule::All(parts),
        };
        self.rules.replace(id, rule);
        Ok(())
    }

    fn draft_has(&self, keyword: &str) -> bool {
        match keyword {
            "const" | "contains" | "propertyNames" => self.draft >= 6,
            "if" => self.draft >= 7,
            "dependentRequired" | "dependentSchemas" => self.draft >= 2019,
            "prefixItems" | "$dynamicRef" => self.draft == 2020,
            "$recursiveRef" => self.draft == 2019,
            "dependencies" => self.draft <= 7,
            "additionalItems" => self.draft <= 2019,
            _ => true,
        }
    }

    fn add(&mut self, rule: Rule) -> Id {
        self.rules.add_at(rule, self.place.clone())
    }

    /// For a rule that some validators ignore: values follow it, and none counts as breaking it.
    fn disputed(&mut self, narrow: Id) -> Id {
        self.add(Rule::Between { narrow, wide: Id::TRUE })
    }

    fn schema_at(&mut self, schema: &'a Value, path: &str) -> Result<Id, String> {
        match schema {
            Value::Bool(valid) => Ok(Id::TRUE.negated_if(!valid)),
            Value::Object(keywords) if keywords.is_empty() => Ok(Id::TRUE),
            Value::Object(_) => Ok(*self.ids.entry(ptr::from_ref(schema)).or_insert_with(|| {
                let id = self.rules.add_at(Rule::All(Vec::new()), Place::schema(path));
                self.unread.push((schema, id));
                id
            })),
            _ => Err(format!("{} must be an object or a boolean, not {}", Place::schema(path), quote(schema))),
        }
    }

    /// A schema under the keyword that is being read, at `key` if that is not empty.
    fn child(&mut self, schema: &'a Value, key: &str) -> Result<Id, String> {
        let slash = if key.is_empty() { "" } else { "/" };
        self.schema_at(schema, &format!("{}/{}{slash}{key}", self.place.path, self.place.keyword))
    }

    fn children(&mut self, list: &'a Value) -> Result<Vec<Id>, String> {
        self.list(list)?.iter().enumerate().map(|(index, schema)| self.child(schema, &index.to_string())).collect()
    }

    /// The schema under another keyword of `schema`, which holds for any value if it is missing.
    fn sibling(&mut self, schema: &'a Value, keyword: &str) -> Result<Id, String> {
        match &schema[keyword] {
            Value::Null => Ok(Id::TRUE),
            sibling => self.schema_at(sibling, &format!("{}/{keyword}", self.place.path)),
        }
    }

    fn combine(&mut self, list: &'a Value, rule: fn(Vec<Id>) -> Rule) -> Result<Id, String> {
        let parts = self.children(list)?;
        Ok(self.add(rule(parts)))
    }

    fn condition(&mut self, condition: &'a Value, schema: &'a Value) -> Result<Id, String> {
        let condition = self.child(condition, "")?;
        let then = self.sibling(schema, "then")?;
        let otherwise = self.sibling(schema, "else")?;
        let options = [[condition, then], [!condition, otherwise]].map(|parts| self.add(Rule::All(parts.into())));
        Ok(self.add(Rule::Any(options.into())))
    }

    fn reference(&mut self, reference: &'a Value, schema: &Value) -> Result<(&'a Value, Id), String> {
        let path = self.text(reference)?;
        let missing = || format!("{} names {}, which is not in this schema", self.place, quote(reference));
        let target = self.references.resolve(schema, path).ok_or_else(missing)?;
        Ok((target, self.schema_at(target, path)?))
    }

    fn dynamic_reference(&mut self, reference: &'a Value, schema: &'a Value) -> Result<Id, String> {
        match self.references.is_one_resource() {
            true => Ok(self.reference(reference, schema)?.1),
            false => Err(format!("{} cannot be enforced in a schema whose parts have their own `$id`", self.place)),
        }
    }

    fn size(&mut self, count: &Value, kind: Kinds, rule: fn(Kinds, u64) -> Rule) -> Result<Id, String> {
        Ok(self.add(rule(kind, self.count(count)?)))
    }

    fn count(&self, value: &Value) -> Result<u64, String> {
        let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        count.map(|count| count as u64).ok_or_else(|| self.expected("a whole number, 0 or more", value))
    }

    fn text(&self, value: &'a Value) -> Result<&'a str, String> {
        value.as_str().ok_or_else(|| self.expected("a string", value))
    }

    fn list(&self, value: &'a Value) -> Result<&'a [Value], String> {
        value.as_array().map(Vec::as_slice).ok_or_else(|| self.expected("a list", value))
    }

    fn map(&self, value: &'a Value) -> Result<&'a serde_json::Map<String, Value>, String> {
        value.as_object().ok_or_else(|| self.expected("an object", value))
    }

    fn expected(&self, what: &str, value: &Value) -> String {
        format!("{} must be {what}, not {}", self.place, quote(value))
    }
}

fn quote(value: &Value) -> String {
    let text = value.to_string();
    let end = text.floor_char_boundary(MAX_QUOTED_BYTES);
    format!("{}{}", &text[..end], if end < text.len() { "…" } else { "" })
}
