use crate::ffi::{attempt, reply, Buffer, Slice};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;

const LONGEST_LINE_MIB: usize = 64;

type Lines = BufReader<DecodeReaderBytes<File, Vec<u8>>>;

#[no_mangle]
extern "C" fn hone_lines_open(path: Slice, out: &mut Buffer) -> Option<Box<Lines>> {
    attempt(out, || {
        let file = File::open(OsStr::from_bytes(path.bytes()))?;
        // Broken UTF-8 passes through, so that the caller can name its line.
        let decoded = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(file);
        Ok(Box::new(BufReader::new(decoded)))
    })
}

#[no_mangle]
extern "C" fn hone_lines_free(_: Option<Box<Lines>>) {}

#[no_mangle]
extern "C" fn hone_lines_next(lines: &mut Lines, out: &mut Buffer) -> bool {
    reply(out, || {
        let mut line = Vec::new();
        let limit = LONGEST_LINE_MIB << 20;
        lines.take(limit as u64 + 1).read_until(b'\n', &mut line)?;
        if line.len() > limit {
            return Err(format!("a line is longer than {LONGEST_LINE_MIB} MiB").into());
        }
        Ok(line)
    })
}
