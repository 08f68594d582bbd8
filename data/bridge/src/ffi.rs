//! How bytes, handles and errors cross the C boundary.

use std::panic::{catch_unwind, set_hook, AssertUnwindSafe};
use std::sync::Once;

pub type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[repr(C)]
pub struct Slice {
    data: *const u8,
    size: usize,
}

impl Slice {
    /// For a call back into C++, which must not keep it.
    pub fn lend(bytes: &[u8]) -> Self {
        Self {
            data: bytes.as_ptr(),
            size: bytes.len(),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        if self.size == 0 {
            return &[];
        }
        // SAFETY: a Slice that Rust reads came from C++, whose memory outlives the call.
        unsafe { std::slice::from_raw_parts(self.data, self.size) }
    }

    pub fn text(&self) -> Outcome<&str> {
        Ok(std::str::from_utf8(self.bytes())?)
    }
}

#[repr(C)]
pub struct Buffer {
    data: *mut u8,
    size: usize,
}

impl Buffer {
    fn fill(&mut self, bytes: Vec<u8>) {
        self.size = bytes.len();
        self.data = Box::into_raw(bytes.into_boxed_slice()).cast();
    }
}

#[no_mangle]
extern "C" fn hone_buffer_free(buffer: &mut Buffer) {
    if !buffer.data.is_null() {
        // SAFETY: a pointer that is not null came from `fill`, with this size.
        drop(unsafe {
            Box::from_raw(std::ptr::slice_from_raw_parts_mut(buffer.data, buffer.size))
        });
    }
}

/// Runs `work`; an error or a panic becomes a message in `out`.
pub fn attempt<T>(out: &mut Buffer, work: impl FnOnce() -> Outcome<T>) -> Option<T> {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| set_hook(Box::new(|_| {})));
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err("the library could not handle this input".into()))
        .map_err(|error| out.fill(error.to_string().into_bytes()))
        .ok()
}

/// Runs `work` and leaves its bytes, or its error, in `out`.
pub fn reply(out: &mut Buffer, work: impl FnOnce() -> Outcome<Vec<u8>>) -> bool {
    attempt(out, work).map(|bytes| out.fill(bytes)).is_some()
}
