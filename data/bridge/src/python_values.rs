//! Where Jinja2 behaves as Python does, and minijinja does not: how values print, and the filters,
//! tests and methods that depend on that or are missing.

use crate::python_json::float_repr;
use crate::python_sequences::{is_pair, items};
use minijinja::value::{from_args, Kwargs, Rest, ValueKind};
use minijinja::{filters, format_filter, Environment, Error, ErrorKind, FormatStyle, State, Value};

const DEEPEST: usize = 200;

pub type Rendered<T = Value> = Result<T, Error>;

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

pub fn install(environment: &mut Environment) {
    environment.set_formatter(|out, _, value| match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => Ok(out.write_str(&to_str(value)?)?),
    });
    environment.set_unknown_method_callback(call_method);

    environment.add_filter("string", to_str);
    environment.add_filter("safe", |value: &Value| {
        to_str(value).map(Value::from_safe_string)
    });
    environment.add_filter("lower", |value: &Value| {
        to_str(value).map(|text| text.to_lowercase())
    });
    environment.add_filter("upper", |value: &Value| {
        to_str(value).map(|text| text.to_uppercase())
    });
    environment.add_filter("trim", trim);
    environment.add_filter("replace", replace);
    environment.add_filter("join", join);
    environment.add_filter("indent", indent);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_filter("int", int);
    environment.add_filter("title", title);
    environment.add_filter("e", escape);
    environment.add_filter("escape", escape);

    let has_items = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    };
    environment.add_test("iterable", has_items);
    environment.add_test("sequence", has_items);
    environment.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
    });
}

/// Python's `str`.
pub fn to_str(value: &Value) -> Rendered<String> {
    let mut text = String::new();
    match value.as_str() {
        Some(own) => text += own,
        None if value.is_undefined() => {}
        None => write_repr(value, 0, &mut text)?,
    }
    Ok(text)
}

fn write_repr(value: &Value, depth: usize, out: &mut String) -> Rendered<()> {
    if depth > DEEPEST {
        return Err(invalid(format!(
            "a value is nested more than {DEEPEST} deep"
        )));
    }
    match value.kind() {
        ValueKind::Undefined => *out += "Undefined",
        ValueKind::String => write_quoted(value.as_str().unwrap_or_default(), out),
        ValueKind::Number if !value.is_integer() => *out += &float_repr(value.clone().try_into()?),
        kind @ (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) => {
            let is_map = kind == ValueKind::Map;
            let (open, close) = match is_map {
                true => ('{', '}'),
                false if is_pair(value) => ('(', ')'),
                false => ('[', ']'),
            };
            out.push(open);
            for (index, item) in value.try_iter()?.enumerate() {
                *out += if index > 0 { ", " } else { "" };
                write_repr(&item, depth + 1, out)?;
                if is_map {
                    *out += ": ";
                    write_repr(&value.get_item(&item)?, depth + 1, out)?;
                }
            }
            out.push(close);
        }
        _ => *out += &value.to_string(),
    }
    Ok(())
}

fn write_quoted(text: &str, out: &mut String) {
    let quote = if text.contains('\'') && !text.contains('"') {
        '"'
    } else {
        '\''
    };
    // Rust escapes the same letters as Python, and also a combining one that opens the text.
    let is_printable = |letter: char| format!("a{letter}").escape_debug().nth(2) != Some('u');
    out.push(quote);
    for letter in text.chars() {
        match (letter, u32::from(letter)) {
            ('\\', _) => *out += "\\\\",
            ('\n' | '\r' | '\t', _) => out.extend(letter.escape_default()),
            _ if letter == quote => out.extend(['\\', quote]),
            (' '..='~', _) => out.push(letter),
            (_, 0x80..) if is_printable(letter) => out.push(letter),
            (_, code @ ..0x100) => *out += &format!("\\x{code:02x}"),
            (_, code @ ..0x10000) => *out += &format!("\\u{code:04x}"),
            (_, code) => *out += &format!("\\U{code:08x}"),
        }
    }
    out.push(quote);
}

fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

/// For a format, which would print these in its own way.
pub fn formattable(value: Value) -> Rendered {
    match value.kind() {
        ValueKind::Number | ValueKind::String => Ok(value),
        _ => to_str(&value).map(Value::from),
    }
}

fn trim(value: &Value, letters: Option<&str>) -> Rendered<String> {
    let goes = |letter| letters.map_or(is_space(letter), |letters| letters.contains(letter));
    Ok(to_str(value)?.trim_matches(goes).to_owned())
}

/// Unlike the method, the filter begins no word after an apostrophe or a digit.
fn title(value: &Value) -> Rendered<String> {
    let text = to_str(value)?;
    let words = text.split_inclusive(|letter| is_space(letter) || "-({[<".contains(letter));
    let capitalised = words.map(|word| {
        let (first, rest) = word.split_at(word.chars().next().map_or(0, char::len_utf8));
        first.to_uppercase() + &rest.to_lowercase()
    });
    Ok(capitalised.collect())
}

fn escape(value: &Value) -> Rendered {
    if value.is_safe() {
        return Ok(value.clone());
    }
    let entities = [
        ("&", "&amp;"),
        ("<", "&lt;"),
        (">", "&gt;"),
        ("'", "&#39;"),
        ("\"", "&#34;"),
    ];
    let escaped = entities
        .iter()
        .fold(to_str(value)?, |text, (mark, entity)| {
            text.replace(mark, entity)
        });
    Ok(Value::from_safe_string(escaped))
}

fn replace(value: &Value, from: &Value, to: &Value, count: Option<usize>) -> Rendered<String> {
    Ok(to_str(value)?.replacen(&to_str(from)?, &to_str(to)?, count.unwrap_or(usize::MAX)))
}

fn join(value: &Value, separator: Option<&str>, options: Kwargs) -> Rendered<String> {
    let attribute: Option<&str> = options.get("attribute")?;
    let separator = separator.or(options.get("d")?).unwrap_or_default();
    options.assert_all_used()?;
    let text_of = |item: Value| match attribute {
        Some(name) => to_str(&item.get_attr(name)?),
        None => to_str(&item),
    };
    let texts: Vec<String> = value.try_iter()?.map(text_of).collect::<Rendered<_>>()?;
    Ok(texts.join(separator))
}

fn indent(
    value: &Value,
    width: Option<Value>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Rendered<String> {
    let width = width.or(options.get("width")?).unwrap_or(Value::from(4));
    let first = first.or(options.get("first")?) == Some(true);
    let blank = blank.or(options.get("blank")?) == Some(true);
    options.assert_all_used()?;
    let margin = match width.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(width.try_into()?),
    };
    let text = to_str(value)? + "\n";
    let indented = |(at, line): (usize, &str)| match if at == 0 {
        first
    } else {
        blank || !line.is_empty()
    } {
        true => format!("{margin}{line}"),
        false => line.to_owned(),
    };
    Ok(text
        .lines()
        .enumerate()
        .map(indented)
        .collect::<Vec<_>>()
        .join("\n"))
}

fn length(value: &Value) -> Rendered<usize> {
    match value.kind() {
        ValueKind::Undefined => Ok(0),
        ValueKind::Iterable => Ok(value.try_iter()?.count()),
        _ => filters::length(value),
    }
}

fn int(state: &State, value: &Value, fallback: Option<Value>) -> Value {
    let whole = filters::int(state, value).ok().filter(|_| !value.is_none());
    whole.or(fallback).unwrap_or(Value::from(0))
}

fn call_method(state: &State, value: &Value, name: &str, args: &[Value]) -> Rendered {
    if let Some(text) = value.as_str() {
        if let Some(result) = call_on_text(text, name, args)? {
            return Ok(result);
        }
    } else if name == "index" && value.kind() != ValueKind::Map {
        let (wanted,): (Value,) = from_args(args)?;
        let place = value.try_iter()?.position(|item| item == wanted);
        return place
            .map(Value::from)
            .ok_or_else(|| invalid("the value is not in the list"));
    } else if name == "items" && value.kind() == ValueKind::Map && args.is_empty() {
        return items(value);
    } else if name == "copy" && args.is_empty() {
        return Ok(value.clone());
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args)
}

/// Nothing for a method that the library has right.
fn call_on_text(text: &str, name: &str, args: &[Value]) -> Rendered<Option<Value>> {
    let argument = || from_args::<(&str,)>(args).map(|(text,)| text);
    let from_right = name.starts_with('r');
    Ok(Some(match name {
        "strip" | "lstrip" | "rstrip" if args.is_empty() => Value::from(match name {
            "lstrip" => text.trim_start_matches(is_space),
            "rstrip" => text.trim_end_matches(is_space),
            _ => text.trim_matches(is_space),
        }),
        "isspace" | "isalpha" | "isalnum" | "isdigit" | "isnumeric" if text.is_empty() => {
            false.into()
        }
        "islower" | "isupper" => {
            let has = |test: fn(char) -> bool| text.chars().any(test);
            let cases = (has(char::is_lowercase), has(char::is_uppercase));
            (cases == (name == "islower", name == "isupper")).into()
        }
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        // Python counts letters, not bytes.
        "find" | "rfind" | "index" | "rindex" => {
            let (wanted, start): (&str, Option<usize>) = from_args(args)?;
            let skipped =
                start.and_then(|start| text.char_indices().nth(start).or(Some((text.len(), ' '))));
            let skipped = skipped.map_or(0, |(at, _)| at);
            let rest = &text[skipped..];
            match if from_right {
                rest.rfind(wanted)
            } else {
                rest.find(wanted)
            } {
                Some(at) => text[..skipped + at].chars().count().into(),
                None if name.ends_with("find") => (-1).into(),
                None => return Err(invalid("substring not found")),
            }
        }
        "partition" | "rpartition" => {
            let mark = argument()?;
            let halves = if from_right {
                text.rsplit_once(mark)
            } else {
                text.split_once(mark)
            };
            let whole = if from_right {
                ["", "", text]
            } else {
                [text, "", ""]
            };
            halves
                .map_or(whole, |(before, after)| [before, mark, after])
                .into_iter()
                .collect()
        }
        "rsplit" => {
            let (mark, most): (Option<&str>, Option<i64>) = from_args(args)?;
            let count = most
                .and_then(|most| usize::try_from(most).ok())
                .map_or(usize::MAX, |most| most + 1);
            let mut parts: Vec<&str> = match mark {
                Some(mark) => text.rsplitn(count, mark).collect(),
                None => rsplit_at_spaces(text, count),
            };
            parts.reverse();
            parts.into_iter().collect()
        }
        "format" => {
            let (values,): (Rest<Value>,) = from_args(args)?;
            let is_plain = |value: &Value| {
                value.is_kwargs() || (value.kind() == ValueKind::Map && text.contains('['))
            };
            let values = values.0.into_iter().map(|value| {
                if is_plain(&value) {
                    Ok(value)
                } else {
                    formattable(value)
                }
            });
            format_filter(
                FormatStyle::StrFormat,
                text,
                &values.collect::<Rendered<Vec<_>>>()?,
            )?
            .into()
        }
        _ => return Ok(None),
    }))
}

fn rsplit_at_spaces(text: &str, count: usize) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut rest = text.trim_end_matches(is_space);
    while !rest.is_empty() {
        let halves = rest
            .rsplit_once(is_space)
            .filter(|_| parts.len() + 1 < count);
        let (before, word) = halves.unwrap_or(("", rest));
        parts.push(word);
        rest = before.trim_end_matches(is_space);
    }
    parts
}
