//! Glue between Hone's C++ and the Rust text libraries. `bridge.h` documents each call.

mod ffi;
mod lines;
mod python_json;
mod template;
mod tokenizer;
