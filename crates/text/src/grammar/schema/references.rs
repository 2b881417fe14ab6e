//! Finds what a `$ref` names within its own document. Nothing is ever fetched.

use std::collections::HashMap;
use std::ptr;

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// Each part of a document would otherwise have to copy a longer one.
const MAX_ID_BYTES: usize = 2048;

pub struct References<'a> {
    id_keyword: &'static str,
    /// The document, and each part of it with an `$id`.
    resources: Vec<(String, &'a Value)>,
    by_uri: HashMap<String, usize>,
    anchors: HashMap<(usize, &'a str), &'a Value>,
    resource_of: HashMap<*const Value, usize>,
}

impl<'a> References<'a> {
    pub fn new(document: &'a Value, id_keyword: &'static str) -> Self {
        let uri = document[id_keyword].as_str().and_then(|id| id.split('#').next()).unwrap_or_default();
        let mut references = Self {
            id_keyword,
            resources: Vec::new(),
            by_uri: HashMap::new(),
            anchors: HashMap::new(),
            resource_of: HashMap::new(),
        };
        references.add_resource(uri.into(), document);
        references.index(document, 0);
        references
    }

    fn add_resource(&mut self, mut uri: String, value: &'a Value) -> usize {
        uri.truncate(uri.floor_char_boundary(MAX_ID_BYTES));
        self.by_uri.entry(uri.clone()).or_insert(self.resources.len());
        self.resources.push((uri, value));
        self.resources.len() - 1
    }

    fn index(&mut self, value: &'a Value, mut resource: usize) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.index(item, resource)),
            Value::Object(fields) => {
                let id = value[self.id_keyword].as_str().unwrap_or_default();
                let (uri, fragment) = id.split_once('#').unwrap_or((id, ""));
                if !uri.is_empty() && !ptr::eq(value, self.resources[0].1) {
                    resource = self.add_resource(join(&self.resources[resource].0, uri), value);
                }
                let anchors = [Some(fragment), value["$anchor"].as_str(), value["$dynamicAnchor"].as_str()];
                for anchor in anchors.into_iter().flatten().filter(|anchor| !anchor.is_empty()) {
                    self.anchors.entry((resource, anchor)).or_insert(value);
                }
                self.resource_of.insert(value, resource);
                fields.values().for_each(|field| self.index(field, resource));
            }
            _ => {}
        }
    }

    pub fn is_one_resource(&self) -> bool {
        self.resources.len() == 1
    }

    /// `from` is the schema that has the reference.
    pub fn resolve(&self, from: &Value, reference: &str) -> Option<&'a Value> {
        let (uri, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let mut resource = *self.resource_of.get(&ptr::from_ref(from))?;
        if !uri.is_empty() {
            resource = *self.by_uri.get(&join(&self.resources[resource].0, uri))?;
        }
        let decoded = percent_decode_str(fragment).decode_utf8().ok()?;
        match fragment.is_empty() || fragment.starts_with('/') {
            true => self.resources[resource].1.pointer(&decoded),
            false => self.anchors.get(&(resource, fragment)).copied(),
        }
    }
}

fn join(base: &str, reference: &str) -> String {
    if reference.split('/').next().is_some_and(|first| first.contains(':')) {
        return reference.into();
    }
    let host_start = base.find("://").map_or(0, |at| at + 3);
    let (origin, path) = base.split_at(base[host_start..].find('/').map_or(0, |at| host_start + at));
    let mut segments: Vec<&str> = if reference.starts_with('/') { Vec::new() } else { path.split('/').collect() };
    segments.pop();
    for segment in reference.split('/') {
        match segment {
            "." => {}
            ".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
    }
    format!("{origin}{}", segments.join("/"))
}
