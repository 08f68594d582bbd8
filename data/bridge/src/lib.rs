//! Glue between Hone's C++ and the Rust text libraries. `bridge.h` documents each call.

mod arrow;
mod ffi;
mod python_json;
mod python_operators;
mod python_sequences;
mod python_values;
mod records;
mod rewrite;
mod template;
mod text;
mod tokenizer;
mod words;

/// Tokenising makes many small allocations, which glibc is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
