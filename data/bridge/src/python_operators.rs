//! The operators in which Jinja2 differs from minijinja. The library has no way to change one, so
//! its instruction is replaced by a call of a function whose name no template can spell.

use crate::python_values::{formattable, invalid, to_str, Rendered};
use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{format_filter, Environment, FormatStyle, Value};
use std::sync::Arc;

/// Those of a dict that a key may also be named after, as `items` is in a JSON schema.
const METHODS: [&str; 5] = [".copy", ".get", ".items", ".keys", ".values"];

pub fn install(environment: &mut Environment) {
    environment.add_function("~", |left: &Value, right: &Value| -> Rendered<String> {
        Ok(to_str(left)? + &to_str(right)?)
    });
    environment.add_function("%", remainder);
    environment.add_function("+", add);
    environment.add_function("[]", |owner: &Value, key: &Value| -> Rendered {
        let item = owner.get_item(key)?;
        Ok(method_of(owner)
            .filter(|_| item.is_undefined())
            .unwrap_or(item))
    });
    for name in METHODS {
        environment.add_function(name, move |owner: &Value| {
            method_of(owner).map_or_else(|| owner.get_attr(&name[1..]), Ok)
        });
    }
}

pub fn replace_in(instructions: &mut Instructions) {
    let all = 0..instructions.len() as u32;
    let has_markup = all.clone().any(|index| {
        matches!(
            instructions.get(index),
            Some(Instruction::ApplyFilter("safe", ..))
        )
    });
    let method_named = |key: &str| METHODS.into_iter().find(|name| &name[1..] == key);
    let mut follows_a_method_name = false;
    for index in all {
        let Some(instruction) = instructions.get_mut(index) else {
            break;
        };
        let call = match instruction {
            Instruction::StringConcat => Some(("~", 2)),
            Instruction::Rem => Some(("%", 2)),
            Instruction::Add if has_markup => Some(("+", 2)),
            Instruction::GetItem if follows_a_method_name => Some(("[]", 2)),
            Instruction::GetAttr(key) => method_named(key).map(|name| (name, 1)),
            _ => None,
        };
        follows_a_method_name = matches!(instruction, Instruction::LoadConst(key) if key.as_str().and_then(method_named).is_some());
        if let Some((name, count)) = call {
            *instruction = Instruction::CallFunction(name, Some(count));
        }
    }
}

/// A method that is not called. It is defined and true, and has nothing in it.
#[derive(Debug)]
struct Method;

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

fn method_of(owner: &Value) -> Option<Value> {
    let is_dict = owner.as_object()?.type_name().contains("Map<");
    is_dict.then(|| Value::from_object(Method))
}

/// Text that is added to the result of `safe` is escaped for HTML, and models were trained on that.
fn add(left: Value, right: Value) -> Rendered {
    use ValueKind::{Iterable, Number, Seq, String};
    let escaped = |value: &Value| match value.is_safe() {
        true => value.to_string(),
        false => [
            ('&', "&amp;"),
            ('<', "&lt;"),
            ('>', "&gt;"),
            ('\'', "&#39;"),
            ('"', "&#34;"),
        ]
        .into_iter()
        .fold(value.to_string(), |text, (mark, entity)| {
            text.replace(mark, entity)
        }),
    };
    Ok(match (left.kind(), right.kind()) {
        (String, String) if left.is_safe() || right.is_safe() => {
            Value::from_safe_string(escaped(&left) + &escaped(&right))
        }
        (String, String) => format!("{left}{right}").into(),
        (Seq | Iterable, Seq | Iterable) => left.try_iter()?.chain(right.try_iter()?).collect(),
        _ if left.is_integer() && right.is_integer() => {
            (i128::from(i64::try_from(left)?) + i128::from(i64::try_from(right)?)).into()
        }
        (Number, Number) => (f64::try_from(left)? + f64::try_from(right)?).into(),
        (left, right) => return Err(invalid(format!("{left} and {right} cannot be added"))),
    })
}

fn remainder(left: Value, right: Value) -> Rendered {
    if let Some(format) = left.as_str() {
        let values = match right.kind() {
            ValueKind::Seq => right
                .try_iter()?
                .map(formattable)
                .collect::<Rendered<_>>()?,
            ValueKind::Map if format.contains("%(") => vec![right],
            _ => vec![formattable(right)?],
        };
        return format_filter(FormatStyle::Printf, format, &values).map(Value::from);
    }
    let is_whole = left.is_integer() && right.is_integer();
    let (left, right) = (f64::try_from(left)?, f64::try_from(right)?);
    match left - right * (left / right).floor() {
        _ if right == 0.0 => Err(invalid("modulo by zero")),
        rest if is_whole => Ok(Value::from(rest as i64)),
        rest => Ok(Value::from(rest)),
    }
}
