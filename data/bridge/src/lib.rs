//! Glue between Hone's C++ and the Rust text libraries. `bridge.h` documents each call.

mod ffi;
mod python_json;
mod records;
mod template;
mod text;
mod tokenizer;
mod words;

/// Tokenising makes many small allocations, which glibc is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
