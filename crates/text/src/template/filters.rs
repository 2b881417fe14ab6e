//! Jinja2's filters on numbers and collections, where minijinja's differ.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, State, Value, filters};

use super::arguments::{add_filter, bind, float, given, integer_or, tidied};
use super::objects::{Generator, is_dict};
use super::print::str_of;
use super::{json, limits, operators, strings};

pub fn add_to(environment: &mut Environment<'static>) {
    add_filter(environment, "tojson", json::tojson);
    add_filter(environment, "default", default);
    add_filter(environment, "d", default);
    add_filter(environment, "int", int);
    add_filter(environment, "float", |state, value, arguments| {
        let [default] = bind(arguments, ["default"])?;
        Ok(float(state, value).map_or_else(|| or(default, 0.0), Value::from))
    });
    add_filter(environment, "join", join);
    add_filter(environment, "attr", |_, value, arguments| {
        let [name] = bind(arguments, ["name"])?;
        let other = || if is_dict(value) { Ok(Value::UNDEFINED) } else { value.get_item(&name) };
        operators::method(value, &name).map_or_else(other, Ok)
    });
    add_filter(environment, "items", |state, value, _| {
        Ok(Generator::of(if value.is_undefined() { Vec::new() } else { limits::tuples(state, value)? }))
    });
    add_filter(environment, "reverse", |state, value, _| match value.kind() {
        ValueKind::String => filters::reverse(value),
        ValueKind::Iterable => Ok(limits::items(state, value)?.into_iter().rev().collect()),
        _ => Ok(Generator::of(limits::items(state, value)?.into_iter().rev().collect())),
    });

    let mut add = |name, filter: Filter| add_filter(environment, name, filter);
    add("sort", by_name(Value::from_function(filters::sort), ["reverse", "case_sensitive", "attribute"]));
    add("dictsort", by_name(Value::from_function(filters::dictsort), ["case_sensitive", "by", "reverse"]));
    add("groupby", by_name(Value::from_function(filters::groupby), ["attribute", "default", "case_sensitive"]));
    add("min", by_name(Value::from_function(filters::min), ["case_sensitive", "attribute"]));
    add("max", by_name(Value::from_function(filters::max), ["case_sensitive", "attribute"]));
    add("sum", by_name(Value::from_function(filters::sum), ["attribute", "start"]));
    add("unique", lazy(by_name(Value::from_function(filters::unique), ["case_sensitive", "attribute"])));
    add("batch", lazy(by_position(Value::from_function(filters::batch), ["linecount", "fill_with"])));
    add("slice", lazy(by_position(Value::from_function(filters::slice), ["slices", "fill_with"])));
    add("map", lazy(Box::new(map)));
    add("select", lazy(as_given(Value::from_function(filters::select))));
    add("reject", lazy(as_given(Value::from_function(filters::reject))));
    add("selectattr", lazy(as_given(Value::from_function(filters::selectattr))));
    add("rejectattr", lazy(as_given(Value::from_function(filters::rejectattr))));
}

pub type Filter = Box<dyn Fn(&mut State, &Value, &[Value]) -> Result<Value, Error> + Send + Sync>;

fn as_given(filter: Value) -> Filter {
    Box::new(move |state, value, arguments| filter.call(state, &[std::slice::from_ref(value), arguments].concat()))
}

/// For a filter that takes its arguments only by name.
pub fn by_name<const N: usize>(filter: Value, names: [&'static str; N]) -> Filter {
    Box::new(move |state, value, arguments| {
        state.consume_fuel(value.len().unwrap_or(0) as u64)?;
        let named = names.into_iter().zip(bind(arguments, names)?).filter(|(_, argument)| given(argument).is_some());
        let typed = named.map(|(name, argument)| match name {
            "attribute" if argument.is_integer() => (name, argument.to_string().into()),
            "reverse" | "case_sensitive" => (name, argument.is_true().into()),
            _ => (name, argument),
        });
        filter.call(state, &[value.clone(), typed.collect::<Kwargs>().into()])
    })
}

fn by_position(filter: Value, names: [&'static str; 2]) -> Filter {
    Box::new(move |state, value, arguments| {
        let [first, second] = bind(arguments, names)?;
        filter.call(state, &[value.clone(), first, second])
    })
}

fn lazy(filter: Filter) -> Filter {
    Box::new(move |state, value, arguments| {
        let list = filter(state, value, arguments)?;
        limits::items(state, &list).map(Generator::of)
    })
}

/// minijinja's does not pass named arguments on to a filter.
fn map(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let Some((name, rest)) = arguments.split_first().and_then(|(first, rest)| Some((first.as_str()?, rest))) else {
        return as_given(Value::from_function(filters::map))(state, value, arguments);
    };
    let items = limits::items(state, value)?;
    let apply = |item: Value| {
        limits::charge_value(state, &item)?;
        let result = state.apply_filter(name, &[&[item], rest].concat())?;
        limits::charge_value(state, &result).map(|()| result)
    };
    items.into_iter().map(apply).collect()
}

fn or(value: Value, default: impl Into<Value>) -> Value {
    if value.is_undefined() { default.into() } else { value }
}

fn default(_: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [other, if_false] = bind(arguments, ["default_value", "boolean"])?;
    let other = if arguments.is_empty() { "".into() } else { other };
    Ok(if value.is_undefined() || (if_false.is_true() && !value.is_true()) { other } else { value.clone() })
}

fn int(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [default, base] = bind(arguments, ["default", "base"])?;
    let base = integer_or(&base, 10)?.try_into().ok();
    let no_names = Kwargs::from_iter::<[(&str, Value); 0]>([]);
    filters::int(state, &tidied(value), Some(or(default, 0)), base, no_names)
}

fn join(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, attribute] = bind(arguments, ["d", "attribute"])?;
    let values = match given(&attribute) {
        Some(path) => {
            state.apply_filter("map", &[value.clone(), Kwargs::from_iter([("attribute", path.clone())]).into()])?
        }
        None => value.clone(),
    };
    let items = limits::items(state, &values)?;
    let texts = items.iter().map(|item| str_of(state, item)).collect::<Result<Vec<_>, _>>()?;
    strings::join(&texts, &str_of(state, &separator)?).map(Value::from)
}
