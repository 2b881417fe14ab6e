//! The methods of Python's values, as far as transformers' sandbox allows them: none may change its value.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::arguments::{bind, invalid};
use super::objects::{View, is_dict};
use super::{limits, strings};

const OF_DICTS: [&str; 5] = ["copy", "get", "items", "keys", "values"];
const OF_LISTS: [&str; 3] = ["copy", "count", "index"];
pub const CHANGING: [&str; 5] = ["clear", "pop", "popitem", "setdefault", "update"];

pub fn is_name(name: &str) -> bool {
    [&OF_DICTS[..], &OF_LISTS, &CHANGING, &strings::METHODS].iter().any(|names| names.contains(&name))
}

pub fn of(value: &Value) -> &'static [&'static str] {
    match value.kind() {
        ValueKind::String => &strings::METHODS,
        ValueKind::Seq => &OF_LISTS,
        _ if is_dict(value) => &OF_DICTS,
        _ => &[],
    }
}

pub fn call(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let view = |name, items| Ok(Value::from_object(View { name, items }));
    match (value.kind(), name) {
        (ValueKind::String, _) => strings::call(state, value, name, arguments),
        (ValueKind::Map | ValueKind::Seq, "copy") => Ok(value.clone()),
        (ValueKind::Map, "keys") => view("dict_keys", limits::items(state, value)?),
        (ValueKind::Map, "values") => {
            view("dict_values", limits::pairs(state, value)?.into_iter().map(|pair| pair.1).collect())
        }
        (ValueKind::Map, "items") => view("dict_items", limits::tuples(state, value)?),
        (ValueKind::Map, "get") => {
            let [key, _] = bind(arguments, ["key", "default"])?;
            let found = value.as_object().and_then(|dict| dict.get_value(&key));
            Ok(found.or_else(|| arguments.get(1).cloned()).unwrap_or_else(|| ().into()))
        }
        (ValueKind::Seq | ValueKind::Iterable, "count" | "index") => {
            let [wanted] = bind(arguments, ["value"])?;
            let items = limits::items(state, value)?;
            let mut places = (0..items.len()).filter(|&index| items[index] == wanted);
            let answer = if name == "count" { Some(places.count()) } else { places.next() };
            answer.map(Value::from).ok_or_else(|| invalid("the value is not in the list"))
        }
        (ValueKind::Bytes, "decode") => Ok(value.to_string().into()),
        _ => pycompat::unknown_method_callback(state, value, name, arguments),
    }
}
