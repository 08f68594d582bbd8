//! The filters of Jinja2 that give tuples or generators, which minijinja lacks, or that compare
//! text without its case.

use crate::python_values::Rendered;
use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Rest};
use minijinja::{filters, Environment, State, Value};
use std::cmp::Ordering;
use std::sync::Arc;

/// A key and its value, which print in round brackets.
#[derive(Debug)]
struct Pair(Value);

impl Object for Pair {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        self.0.get_item(index).ok()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(2)
    }
}

/// It is true even when it has no items.
#[derive(Debug)]
struct Generator(Vec<Value>);

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.clone())
    }
}

fn generator(items: Vec<Value>) -> Value {
    Value::from_object(Generator(items))
}

pub fn install(environment: &mut Environment) {
    environment.add_filter("items", items);
    environment.add_filter("dictsort", |value: &Value, options: Kwargs| {
        pairs(filters::dictsort(value, options)?)
    });
    environment.add_filter("max", |value: &Value, options| {
        extreme(value, options, Ordering::Greater)
    });
    environment.add_filter("min", |value: &Value, options| {
        extreme(value, options, Ordering::Less)
    });

    type Name<'a> = std::borrow::Cow<'a, str>;
    type Arguments = Rest<Value>;
    environment.add_filter(
        "select",
        |state: &State, value, test: Option<Name>, rest: Arguments| {
            filters::select(state, value, test, rest).map(generator)
        },
    );
    environment.add_filter(
        "reject",
        |state: &State, value, test: Option<Name>, rest: Arguments| {
            filters::reject(state, value, test, rest).map(generator)
        },
    );
    environment.add_filter(
        "selectattr",
        |state: &State, value, field: Name, test: Option<Name>, rest: Arguments| {
            filters::selectattr(state, value, field, test, rest).map(generator)
        },
    );
    environment.add_filter(
        "rejectattr",
        |state: &State, value, field: Name, test: Option<Name>, rest: Arguments| {
            filters::rejectattr(state, value, field, test, rest).map(generator)
        },
    );
    environment.add_filter("map", |state: &State, value, rest: Arguments| {
        filters::map(state, value, rest).map(generator)
    });
}

pub fn is_pair(value: &Value) -> bool {
    value.downcast_object_ref::<Pair>().is_some()
}

pub fn items(value: &Value) -> Rendered {
    match value.is_undefined() {
        true => Ok(Value::from(Vec::<Value>::new())),
        false => pairs(filters::items(value)?),
    }
}

fn pairs(lists: Value) -> Rendered {
    Ok(lists
        .try_iter()?
        .map(|list| Value::from_object(Pair(list)))
        .collect())
}

/// The first item that no other lies beyond.
fn extreme(value: &Value, options: Kwargs, beyond: Ordering) -> Rendered {
    let attribute: Option<&str> = options.get("attribute")?;
    let keeps_case = options.get::<Option<bool>>("case_sensitive")? == Some(true);
    options.assert_all_used()?;
    let mut best: Option<(Value, Value)> = None;
    for item in value.try_iter()? {
        let mut key = attribute.map_or(Ok(item.clone()), |name| item.get_attr(name))?;
        if let Some(text) = key.as_str().filter(|_| !keeps_case) {
            key = text.to_lowercase().into();
        }
        if best
            .as_ref()
            .is_none_or(|(so_far, _)| key.cmp(so_far) == beyond)
        {
            best = Some((key, item));
        }
    }
    Ok(best.map_or(Value::UNDEFINED, |(_, item)| item))
}
