//! A file's bytes as UTF-8 with line feeds, and a way to see what a parser has taken of them.

use crate::ffi::Outcome;
use encoding_rs::Encoding;
use encoding_rs_rw::{DecodingReader, MalformedError};
use std::cell::{Cell, RefCell};
use std::io::{BufRead, Error, Read, Result};

/// Stands for bytes that do not decode, and for NUL. No UTF-8 holds it.
pub const UNDECODABLE: u8 = 0xff;
const LONGEST_RECORD_MIB: usize = 64;

pub struct Text<R> {
    decoded: DecodingReader<R>,
    after_return: bool,
}

impl<R: BufRead> Text<R> {
    /// A byte-order mark wins over `encoding`.
    pub fn new(bytes: R, encoding: &str) -> Outcome<Self> {
        // Python's names that the web's standard lacks.
        let label = match encoding.to_ascii_lowercase().as_str() {
            "latin-1" => "latin1",
            "utf-8-sig" => "utf-8",
            "cp932" => "ms932",
            "cp936" => "gbk",
            "cp949" => "euc-kr",
            _ => encoding,
        };
        let encoding = Encoding::for_label_no_replacement(label.as_bytes()).ok_or(format!(
            "encoding: '{encoding}' is not a known name, such as cp1252, latin1, utf-16le, \
             shift_jis or gbk"
        ))?;
        Ok(Self {
            decoded: DecodingReader::new(bytes, encoding.new_decoder()),
            after_return: false,
        })
    }
}

impl<R: BufRead> Read for Text<R> {
    fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        let count = match self.decoded.read(out) {
            Err(error) if MalformedError::wrapped_in(&error).is_some() => {
                out[0] = UNDECODABLE;
                1
            }
            count => count?,
        };
        let mut kept = 0;
        for at in 0..count {
            let byte = out[at];
            out[kept] = match byte {
                b'\r' => b'\n',
                0 => UNDECODABLE,
                _ => byte,
            };
            kept += usize::from(!(self.after_return && byte == b'\n'));
            self.after_return = byte == b'\r';
        }
        if kept == 0 && count > 0 {
            return self.read(out);
        }
        Ok(kept)
    }
}

/// Keeps what is read through a reference to it, until that is taken.
pub struct Tap<R> {
    text: RefCell<R>,
    held: RefCell<Vec<u8>>,
    lines_taken: Cell<usize>,
}

impl<R> Tap<R> {
    pub fn new(text: R) -> Self {
        Self {
            text: text.into(),
            held: RefCell::default(),
            lines_taken: Cell::new(0),
        }
    }

    /// Up to `count` bytes without the `padding` at their start, and the line where they begin.
    pub fn take_record(&self, count: usize, padding: &[u8]) -> (usize, Vec<u8>) {
        let lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
        let mut held = self.held.borrow_mut();
        let end = count.min(held.len());
        let start = held[..end].iter().take_while(|byte| padding.contains(byte));
        let start = start.count();
        let line = self.lines_taken.get() + lines(&held[..start]) + 1;
        let record = held[start..end].to_vec();
        self.lines_taken.set(line - 1 + lines(&record));
        held.drain(..end);
        (line, record)
    }
}

impl<R: Read> Read for &Tap<R> {
    fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        let mut held = self.held.borrow_mut();
        if held.len() > LONGEST_RECORD_MIB << 20 {
            let line = self.lines_taken.get() + 1;
            return Err(Error::other(format!(
                "the row at line {line} is longer than {LONGEST_RECORD_MIB} MiB"
            )));
        }
        let count = self.text.borrow_mut().read(out)?;
        held.extend_from_slice(&out[..count]);
        Ok(count)
    }
}
