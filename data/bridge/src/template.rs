//! A Jinja environment set up as transformers sets up its own.

use crate::ffi::{attempt, reply, Buffer, Outcome, Slice};
use crate::python_json::tojson;
use crate::python_operators;
use crate::python_sequences;
use crate::python_values::{self, invalid};
use minijinja::machinery::{
    make_string_output, tokenize, CompiledTemplate, TemplateConfig, Token, Vm, WhitespaceConfig,
};
use minijinja::value::merge_maps;
use minijinja::{context, AutoEscape, Environment, Error, Value};
use std::fmt::Write;
use std::sync::Arc;

const NAME: &str = "chat template";
/// Instructions a render may run: thousands of times what a long conversation takes.
const FUEL: u64 = 50_000_000;
const SPACES: WhitespaceConfig = WhitespaceConfig {
    keep_trailing_newline: false,
    lstrip_blocks: true,
    trim_blocks: true,
};

struct Template {
    environment: Environment<'static>,
    variables: Value,
    /// It borrows from `_source`, and so comes before it, to be dropped first.
    compiled: CompiledTemplate<'static>,
    _source: Arc<str>,
}

/// transformers' `generation` blocks only mark answers, which Hone finds by itself. Jinja also reads
/// every line end as a line feed.
fn plain_jinja(source: &str) -> Outcome<String> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut plain = String::new();
    let mut copied = 0;
    let mut opens_a_tag = false;
    for token in tokenize(&source, false, Default::default(), SPACES) {
        let (token, span) = token?;
        if let (true, Token::Ident(name @ ("generation" | "endgeneration"))) = (opens_a_tag, &token)
        {
            plain += &source[copied..span.start_offset as usize];
            plain += if *name == "generation" {
                "if true"
            } else {
                "endif"
            };
            copied = span.end_offset as usize;
        }
        opens_a_tag = matches!(token, Token::BlockStart);
    }
    Ok(plain + &source[copied..])
}

fn compile(source: &str) -> Outcome<CompiledTemplate<'_>> {
    let config = TemplateConfig {
        syntax_config: Default::default(),
        ws_config: SPACES,
        default_auto_escape: Arc::new(|_| AutoEscape::None),
    };
    let mut compiled = CompiledTemplate::new(NAME, source, &config)?;
    python_operators::replace_in(&mut compiled.instructions);
    Ok(compiled)
}

#[no_mangle]
extern "C" fn hone_template_new(
    source: Slice,
    variables: Slice,
    now: i64,
    out: &mut Buffer,
) -> Option<Box<Template>> {
    attempt(out, || {
        let now = chrono::DateTime::from_timestamp(now, 0).ok_or("the time is out of range")?;
        let mut environment = Environment::new();
        environment.set_fuel(Some(FUEL));
        python_values::install(&mut environment);
        python_sequences::install(&mut environment);
        python_operators::install(&mut environment);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(invalid(message))
        });
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            write!(text, "{}", now.format(format))?;
            Ok::<_, Error>(text)
        });
        let source: Arc<str> = plain_jinja(source.text()?)?.into();
        // SAFETY: the text neither moves nor changes, and the Template keeps it beyond `compiled`.
        let compiled = compile(unsafe { &*Arc::as_ptr(&source) })?;
        Ok(Box::new(Template {
            environment,
            variables: serde_json::from_str(variables.text()?)?,
            compiled,
            _source: source,
        }))
    })
}

#[no_mangle]
extern "C" fn hone_template_free(_: Option<Box<Template>>) {}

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
    template: &Template,
    chat: &Value,
    count: usize,
    add_generation_prompt: bool,
    out: &mut Buffer,
) -> bool {
    reply(out, || {
        let messages: Value = chat.get_attr("messages")?.try_iter()?.take(count).collect();
        // The later win.
        let variables = merge_maps([
            context! { tools => (), documents => () },
            template.variables.clone(),
            chat.get_attr("variables")?,
            context! { messages, add_generation_prompt },
        ]);
        let mut text = String::new();
        let CompiledTemplate {
            instructions,
            blocks,
            ..
        } = &template.compiled;
        Vm::new(&template.environment).eval(
            instructions,
            variables,
            blocks,
            &mut make_string_output(&mut text),
            AutoEscape::None,
        )?;
        Ok(text.into_bytes())
    })
}
