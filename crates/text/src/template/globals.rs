//! The functions that transformers and Jinja2 give a template, and the tests in which minijinja differs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::value::{Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::arguments::{self, bind, invalid};
use super::limits;
use super::objects::{Generator, View, is_dict};
use super::print::str_of;

/// A template's error message is cut to this length, since some quote the whole conversation.
const MAX_ERROR_BYTES: usize = 1000;

pub fn add_to(environment: &mut Environment<'static>) {
    environment.add_function("raise_exception", |state: &State, message: &Value| {
        let message = str_of(state, message)?;
        Err::<Value, _>(invalid(&message[..message.floor_char_boundary(MAX_ERROR_BYTES)]))
    });
    environment.add_function("strftime_now", |state: &State, format: &str| {
        // A field can be a hundred times as wide as its code.
        state.consume_fuel(2 * format.len() as u64)?;
        let config = Config::new().custom(PosixCustom::new()).lenient(true);
        // Python's `now` has no time zone, and counts microseconds.
        let format = format.replace("%Z", "").replace("%z", "").replace("%f", "%6f");
        let text = BrokenDownTime::from(&jiff::ZonedDateTime::now()).to_string_with_config(&config, format);
        text.map_err(|error| invalid(error.to_string()))
    });
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
    environment
        .add_function("cycler", |items: Rest<Value>| Value::from_object(Cycler { items: items.0, turn: 0.into() }));
    environment.add_function("namespace", |state: &mut State, arguments: Rest<ValueOrKwargs>| {
        minijinja::functions::namespace(Some(Arc::new(Dict).call(state, &arguments.into_values())?.into()))
    });
    environment.add_global("dict", Value::from_object(Dict));
    // A template may test a variable of this name.
    environment.remove_global("debug");

    environment.add_test("mapping", is_dict);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_test("iterable", |value: &Value| is_sequence(value) || value.kind() == ValueKind::Iterable);
    environment.add_test("sequence", is_sequence);
    environment.add_test("callable", |value: &Value| match value.kind() {
        ValueKind::Undefined | ValueKind::Plain => true,
        // A macro.
        ValueKind::Map => !is_dict(value) && value.get_attr("caller").is_ok_and(|flag| !flag.is_undefined()),
        _ => false,
    });
}

/// Whatever has a length and takes an index.
fn is_sequence(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String | ValueKind::Bytes | ValueKind::Seq => true,
        ValueKind::Iterable => {
            value.downcast_object_ref::<Generator>().is_none() && value.downcast_object_ref::<View>().is_none()
        }
        _ => is_dict(value),
    }
}

#[derive(Debug)]
struct Dict;

impl Object for Dict {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State, arguments: &[Value]) -> Result<Value, Error> {
        let (positional, named) = arguments::split(arguments)?;
        let mut pairs = Vec::new();
        for source in positional.iter().chain([&named.into()]) {
            if source.kind() == ValueKind::Map {
                pairs.extend(limits::pairs(state, source)?);
                continue;
            }
            for pair in limits::items(state, source)? {
                pairs.push((pair.get_item_by_index(0)?, pair.get_item_by_index(1)?));
            }
        }
        Ok(Value::from_pairs(pairs))
    }

    fn call_method(self: &Arc<Self>, state: &mut State, name: &str, arguments: &[Value]) -> Result<Value, Error> {
        if name != "fromkeys" {
            return Err(ErrorKind::UnknownMethod.into());
        }
        let [keys, value] = bind(arguments, ["iterable", "value"])?;
        let value = if value.is_undefined() { ().into() } else { value };
        Ok(Value::from_pairs(limits::items(state, &keys)?.into_iter().map(|key| (key, value.clone()))))
    }
}

#[derive(Debug)]
struct Cycler {
    items: Vec<Value>,
    turn: AtomicUsize,
}

impl Cycler {
    fn at(&self, turn: usize) -> Value {
        turn.checked_rem(self.items.len()).map(|index| self.items[index].clone()).unwrap_or_default()
    }
}

impl Object for Cycler {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        (key.as_str()? == "current").then(|| self.at(self.turn.load(Ordering::Relaxed)))
    }

    fn call_method(self: &Arc<Self>, _: &mut State, name: &str, _: &[Value]) -> Result<Value, Error> {
        match name {
            "next" => Ok(self.at(self.turn.fetch_add(1, Ordering::Relaxed))),
            "reset" => {
                self.turn.store(0, Ordering::Relaxed);
                Ok(().into())
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}
