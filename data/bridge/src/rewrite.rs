//! Mends on their way to a parser what Python's readers take, and Rust's do not.

use std::io::{Read, Result};

/// A reader whose every piece has been through `rewrite`. An empty piece is the end.
pub struct Rewritten<R, F> {
    text: R,
    rewrite: F,
    ready: Vec<u8>,
    taken: usize,
}

impl<R: Read, F: FnMut(&[u8], &mut Vec<u8>)> Rewritten<R, F> {
    pub fn new(text: R, rewrite: F) -> Self {
        Self {
            text,
            rewrite,
            ready: Vec::new(),
            taken: 0,
        }
    }
}

impl<R: Read, F: FnMut(&[u8], &mut Vec<u8>)> Read for Rewritten<R, F> {
    fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        while self.taken == self.ready.len() {
            self.ready.clear();
            self.taken = 0;
            let count = self.text.read(out)?;
            (self.rewrite)(&out[..count], &mut self.ready);
            if count == 0 {
                break;
            }
        }
        let count = (&self.ready[self.taken..]).read(out)?;
        self.taken += count;
        Ok(count)
    }
}

/// pandas and Python write NaN for a missing value.
pub fn nan_as_null() -> impl FnMut(&[u8], &mut Vec<u8>) {
    const NAN: &[u8] = b"NaN";
    let (mut in_string, mut escaped, mut matched) = (false, false, 0);
    move |piece, out| {
        for &byte in piece {
            if !in_string && byte == NAN[matched] {
                matched = (matched + 1) % NAN.len();
                out.extend(if matched == 0 {
                    b"null".as_slice()
                } else {
                    b""
                });
                continue;
            }
            if matched > 0 {
                out.extend(&NAN[..std::mem::take(&mut matched)]);
            }
            out.push(byte);
            in_string = byte != b'\n' && in_string != (byte == b'"' && !escaped);
            escaped = in_string && !escaped && byte == b'\\';
        }
        if piece.is_empty() {
            out.extend(&NAN[..std::mem::take(&mut matched)]);
        }
    }
}

pub fn without_spaces_after(separator: u8) -> impl FnMut(&[u8], &mut Vec<u8>) {
    let (mut is_quoted, mut in_quotes, mut previous) = (false, false, b'\n');
    move |piece, out| {
        for &byte in piece {
            if !in_quotes && previous == separator && byte == b' ' {
                continue;
            }
            if !in_quotes && (previous == separator || previous == b'\n') {
                is_quoted = byte == b'"';
            }
            in_quotes ^= is_quoted && byte == b'"';
            previous = byte;
            out.push(byte);
        }
    }
}
