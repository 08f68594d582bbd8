//! A Jinja environment set up as transformers sets up its own.

use crate::ffi::{attempt, reply, Buffer, Slice};
use crate::python_json::tojson;
use minijinja::{context, Environment, Error, ErrorKind, Value};
use std::fmt::Write;

const NAME: &str = "chat template";
/// Instructions a render may run: thousands of times what a long conversation takes.
const FUEL: u64 = 50_000_000;

fn raise_exception(message: String) -> Result<(), Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

#[no_mangle]
extern "C" fn hone_template_new(
    source: Slice,
    now: i64,
    out: &mut Buffer,
) -> Option<Box<Environment<'static>>> {
    attempt(out, || {
        let now = chrono::DateTime::from_timestamp(now, 0).ok_or("the time is out of range")?;
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // Unlike Python, minijinja can iterate over none.
        environment.add_test("iterable", |value: &Value| {
            !value.is_none() && value.try_iter().is_ok()
        });
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            write!(text, "{}", now.format(format))?;
            Ok::<_, Error>(text)
        });
        environment.add_template_owned(NAME, source.text()?.to_owned())?;
        Ok(Box::new(environment))
    })
}

#[no_mangle]
extern "C" fn hone_template_free(_: Option<Box<Environment<'static>>>) {}

#[no_mangle]
extern "C" fn hone_chat_new(variables: Slice, out: &mut Buffer) -> Option<Box<Value>> {
    attempt(out, || {
        Ok(Box::new(serde_json::from_str(variables.text()?)?))
    })
}

#[no_mangle]
extern "C" fn hone_chat_free(_: Option<Box<Value>>) {}

#[no_mangle]
extern "C" fn hone_template_render(
    environment: &Environment<'static>,
    chat: &Value,
    count: usize,
    add_generation_prompt: bool,
    out: &mut Buffer,
) -> bool {
    reply(out, || {
        let messages: Value = chat.get_attr("messages")?.try_iter()?.take(count).collect();
        let variables = context! { messages, add_generation_prompt, ..chat.clone() };
        let text = environment.get_template(NAME)?.render(variables)?;
        Ok(text.into_bytes())
    })
}
