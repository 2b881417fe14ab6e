//! Python's kinds of value that a template can tell from a list or a dict.

use std::collections::VecDeque;
use std::sync::Arc;

use indexmap::IndexMap;
use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Serde, Tuple};
use minijinja::{Error, State, Value};
use parking_lot::Mutex;

use super::arguments;

/// To minijinja, namespaces, loops and macros are maps as well.
pub fn is_dict(value: &Value) -> bool {
    value.downcast_object_ref::<IndexMap<Value, Value>>().is_some()
        || value.downcast_object_ref::<RequestValue>().is_some()
}

/// A message or a tool of the request. It does not count towards the size of a template's own values.
#[derive(Debug)]
pub struct RequestValue(Value);

impl RequestValue {
    pub fn list(items: &[serde_json::Value]) -> Value {
        items.iter().map(|item| Value::from_object(Self(Serde(item).into()))).collect()
    }
}

impl Object for RequestValue {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.0.as_object().map_or(Enumerator::Empty, |fields| fields.enumerate())
    }
}

/// The result of filters such as `map` and `select`. As in Python, it is true even when empty, and can be read once.
#[derive(Debug)]
pub struct Generator(Mutex<VecDeque<Value>>);

impl Generator {
    pub fn of(items: Vec<Value>) -> Value {
        Value::from_object(Self(Mutex::new(items.into())))
    }

    pub fn peek(&self) -> Vec<Value> {
        self.0.lock().iter().cloned().collect()
    }
}

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let generator = self.clone();
        let left = self.0.lock().len();
        Enumerator::Iter(Box::new((0..left).map(move |_| generator.0.lock().pop_front().unwrap_or_default())))
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

/// The keys, values or items of a dict.
#[derive(Debug)]
pub struct View {
    pub name: &'static str,
    pub items: Vec<Value>,
}

impl Object for View {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let view = self.clone();
        Enumerator::RevIter(Box::new((0..self.items.len()).map(move |index| view.items[index].clone())))
    }
}

/// A method that is named but not called, as in `schema.items`.
#[derive(Debug)]
pub struct Method {
    pub receiver: Value,
    pub name: Arc<str>,
}

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State, arguments: &[Value]) -> Result<Value, Error> {
        self.receiver.call_method(state, &self.name, arguments)
    }
}

/// A macro whose last two parameters are `varargs` and `kwargs`, which gather the arguments that the others leave.
#[derive(Debug)]
pub struct Variadic(pub Value);

impl Object for Variadic {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State, given: &[Value]) -> Result<Value, Error> {
        let mut parameters: Vec<Value> = self.0.get_attr("arguments")?.try_iter()?.collect();
        parameters.truncate(parameters.len() - 2);
        let (positional, named) = arguments::split(given)?;
        let (own, extra) = positional.split_at(parameters.len().min(positional.len()));
        let named = named.args().map(|name| (name, named.get::<Value>(name).unwrap_or_default()));
        let (mut own_named, extra_named): (Vec<_>, Vec<_>) =
            named.partition(|(name, _)| *name == "caller" || parameters.contains(&Value::from(*name)));
        own_named.push(("varargs", Tuple::from(extra.to_vec()).into()));
        own_named.push(("kwargs", Value::from_pairs(extra_named)));
        self.0.call(state, &[own, &[Kwargs::from_iter(own_named).into()]].concat())
    }
}
