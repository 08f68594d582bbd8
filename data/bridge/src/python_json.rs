//! The `tojson` filter with the bytes of Python's `json.dumps`, which models were trained on.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

struct Style {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

pub fn tojson(value: Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    let flag = |name| options.get::<Option<bool>>(name).map(|on| on == Some(true));

    if value.is_undefined() {
        return Err(invalid("tojson is given an undefined value".into()));
    }
    let mut json = serde_json::to_value(&value).map_err(|error| invalid(error.to_string()))?;
    if flag("sort_keys")? {
        json.sort_all_objects();
    }
    let indent: Option<usize> = options.get("indent")?;
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair
            .try_into()
            .map_err(|_| invalid("tojson takes two separators".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ascii = flag("ensure_ascii")?;
    options.assert_all_used()?;

    let style = Style {
        indent,
        comma,
        colon,
    };
    let text = style.dump(&json, 0);
    Ok(if ascii { escape_to_ascii(&text) } else { text })
}

impl Style {
    fn dump(&self, json: &Json, depth: usize) -> String {
        match json {
            Json::Array(items) if !items.is_empty() => {
                let items = items.iter().map(|item| self.dump(item, depth + 1));
                format!("[{}]", self.join(items, depth))
            }
            Json::Object(fields) if !fields.is_empty() => {
                let fields = fields.iter().map(|(key, item)| {
                    let key = Json::from(key.as_str());
                    format!("{key}{}{}", self.colon, self.dump(item, depth + 1))
                });
                format!("{{{}}}", self.join(fields, depth))
            }
            _ if json.is_f64() => json.as_f64().map(float_repr).unwrap_or_default(),
            _ => json.to_string(),
        }
    }

    fn join(&self, items: impl Iterator<Item = String>, depth: usize) -> String {
        let new_line = |depth: usize| match self.indent {
            Some(width) => format!("\n{}", " ".repeat(width * depth)),
            None => String::new(),
        };
        let lines: Vec<String> = items.map(|item| new_line(depth + 1) + &item).collect();
        lines.join(&self.comma) + &new_line(depth)
    }
}

/// Rust switches to an exponent where Python does, but writes it without a sign or padding.
pub fn float_repr(number: f64) -> String {
    let text = format!("{number:?}").replace("NaN", "nan");
    match text.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse().unwrap_or(0)),
        None => text,
    }
}

fn escape_to_ascii(text: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte < 0x7f => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escape).collect()
}
