//! Arguments as Python passes them: each by its position or by its name.

use minijinja::value::{Kwargs, Rest, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

pub fn split(arguments: &[Value]) -> Result<(&[Value], Kwargs), Error> {
    from_args(arguments)
}

/// The argument for each of `names`, undefined where none is given.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (positional, named) = split(arguments)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let argument = |index: usize| positional.get(index).cloned().or_else(|| named.get(names[index]).ok());
    let values = std::array::from_fn(|index| argument(index).unwrap_or_default());
    named.assert_all_used().map(|()| values)
}

pub fn given(value: &Value) -> Option<&Value> {
    (!value.is_undefined() && !value.is_none()).then_some(value)
}

pub fn text(value: &Value) -> Result<&str, Error> {
    value.as_str().ok_or_else(|| invalid(format!("expected a string, not {}", value.kind())))
}

pub fn integer_or(value: &Value, default: i64) -> Result<i64, Error> {
    given(value).map_or(Ok(default), |value| value.clone().try_into())
}

/// A negative size counts as zero.
pub fn size_or(value: &Value, default: i64) -> Result<usize, Error> {
    Ok(integer_or(value, default)?.try_into().unwrap_or(0))
}

pub fn add_filter(
    environment: &mut Environment<'static>,
    name: &'static str,
    filter: impl Fn(&mut State, &Value, &[Value]) -> Result<Value, Error> + Send + Sync + 'static,
) {
    environment.add_filter(name, move |state: &mut State, value: Value, arguments: Rest<ValueOrKwargs>| {
        filter(state, &value, &arguments.into_values())
    });
}

/// Python reads a number with spaces around it and underscores in it.
pub fn tidied(number: &Value) -> Value {
    number.as_str().map_or_else(|| number.clone(), |text| text.trim().replace('_', "").into())
}

pub fn float(state: &State, value: &Value) -> Option<f64> {
    let number = filters::float(state, &tidied(given(value)?), None, Kwargs::from_iter::<[(&str, Value); 0]>([]));
    number.ok()?.try_into().ok()
}
