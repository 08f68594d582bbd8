//! Cuts files into records, each format with its library.

use crate::ffi::{attempt, Buffer, Outcome, Slice};
use crate::rewrite::{nan_as_null, without_spaces_after, Rewritten};
use crate::text::{Tap, Text, UNDECODABLE};
use flate2::bufread::MultiGzDecoder;
use parquet::file::reader::{ChunkReader, FileReader, SerializedFileReader};
use parquet::record::Field;
use serde::de::{Deserializer, Error, IgnoredAny, SeqAccess, Visitor};
use serde_json::{json, Value};
use std::ffi::{c_void, OsStr};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;

#[repr(u8)]
#[allow(dead_code, reason = "only C++ makes one")]
enum Framing {
    Lines,
    Json,
    Table,
    Parquet,
    Arrow,
}

#[repr(C)]
struct Source {
    path: Slice,
    encoding: Slice,
    skips_spaces: bool,
    framing: Framing,
    separator: u8,
}

/// Takes a record's line and bytes, and says whether to go on.
pub type Visit<'a> = &'a mut dyn FnMut(usize, &[u8]) -> bool;

#[no_mangle]
extern "C" fn hone_read(
    source: &Source,
    visit: extern "C" fn(*mut c_void, usize, Slice) -> bool,
    context: *mut c_void,
    out: &mut Buffer,
) -> bool {
    let visit: Visit = &mut |line, record| visit(context, line, Slice::lend(record));
    attempt(out, || read(source, visit)).is_some()
}

fn read(source: &Source, visit: Visit) -> Outcome<()> {
    let file = File::open(OsStr::from_bytes(source.path.bytes()))?;
    let mut bytes: Box<dyn BufRead> = Box::new(BufReader::new(&file));
    let is_gzip = bytes.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    if is_gzip {
        bytes = Box::new(BufReader::new(MultiGzDecoder::new(bytes)));
    }
    let text = |bytes| Text::new(bytes, source.encoding.text()?);
    match source.framing {
        Framing::Lines => lines(text(bytes)?, visit),
        Framing::Json => json(Rewritten::new(text(bytes)?, nan_as_null()), visit),
        Framing::Table if source.skips_spaces => table(
            Rewritten::new(text(bytes)?, without_spaces_after(source.separator)),
            source.separator,
            visit,
        ),
        Framing::Table => table(text(bytes)?, source.separator, visit),
        Framing::Parquet if is_gzip => {
            let mut whole = Vec::new();
            bytes.read_to_end(&mut whole)?;
            parquet(bytes::Bytes::from(whole), visit)
        }
        Framing::Parquet => parquet(file.try_clone()?, visit),
        Framing::Arrow => crate::arrow::rows(bytes, visit),
    }
}

fn lines(text: impl Read, visit: Visit) -> Outcome<()> {
    let tap = Tap::new(text);
    let mut reader = BufReader::new(&tap);
    loop {
        let (line, record) = tap.take_record(reader.skip_until(b'\n')?, b"");
        if record.is_empty() || !visit(line, &record) {
            return Ok(());
        }
    }
}

fn table(text: impl Read, separator: u8, visit: Visit) -> Outcome<()> {
    let tap = Tap::new(text);
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(&tap);
    let mut cells = csv::ByteRecord::new();
    let mut start = 0;
    while reader.read_byte_record(&mut cells)? {
        let end = reader.position().byte() as usize;
        let (line, mut record) = tap.take_record(end - start, b"\n");
        start = end;
        for cell in &cells {
            record.push(0);
            record.extend(cell);
        }
        if !visit(line, &record) {
            break;
        }
    }
    Ok(())
}

fn parquet(file: impl ChunkReader + 'static, visit: Visit) -> Outcome<()> {
    let reader = SerializedFileReader::new(file)?;
    for (index, row) in reader.get_row_iter(None)?.enumerate() {
        let row = to_json(&Field::Group(row?));
        if !visit(index + 1, &serde_json::to_vec(&row)?) {
            break;
        }
    }
    Ok(())
}

fn to_json(field: &Field) -> Value {
    match field {
        // Parquet gives each object the keys of all the others in its column.
        Field::Group(row) => row
            .get_column_iter()
            .filter(|(_, member)| **member != Field::Null)
            .map(|(name, member)| (name.clone(), to_json(member)))
            .collect(),
        Field::ListInternal(list) => list.elements().iter().map(to_json).collect(),
        Field::Bytes(bytes) => bytes_as_json(bytes.data()),
        _ => field.to_json_value(),
    }
}

/// Some writers store text as bytes. Other bytes must not pass for text in Base64.
pub fn bytes_as_json(bytes: &[u8]) -> Value {
    let in_base64 = || Field::Bytes(bytes.to_vec().into()).to_json_value();
    std::str::from_utf8(bytes).map_or_else(|_| json!({"base64": in_base64()}), Value::from)
}

/// Calls its function after each item of an array, until that returns false.
struct Items<F>(F);

impl<'de, F: FnMut() -> bool> Visitor<'de> for Items<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element::<IgnoredAny>()?.is_some() {
            if !self.0() {
                return Err(A::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}

/// An array, objects that take several lines each, or else a value a line.
fn json(mut text: impl Read, visit: Visit) -> Outcome<()> {
    let mut head = Vec::new();
    text.by_ref().take(1 << 16).read_to_end(&mut head)?;
    let opening = head.trim_ascii_start();
    let first_line = opening
        .split(|&byte| byte == b'\n')
        .next()
        .unwrap_or_default();
    let text = head.as_slice().chain(text);
    if !opening.starts_with(b"[") && first_line.trim_ascii_end() != b"{" {
        return lines(text, visit);
    }

    let tap = Tap::new(BufReader::new(text));
    let mut parser = serde_json::Deserializer::from_reader(&tap);
    let mut goes_on = true;
    let mut hand_over = || {
        let (line, record) = tap.take_record(usize::MAX, b"[, \t\n");
        goes_on = visit(line, &record);
        goes_on
    };
    let parsed = if opening.starts_with(b"[") {
        let items = parser.deserialize_seq(Items(hand_over));
        items.and_then(|()| parser.end())
    } else {
        let mut values = parser.into_iter::<IgnoredAny>();
        let failure = values.find(|value| value.is_err() || !hand_over());
        failure.transpose().map(drop)
    };

    let (line, rest) = tap.take_record(usize::MAX, b" \t\n");
    match parsed {
        Err(_) if !goes_on => {}
        Err(_) if rest.contains(&UNDECODABLE) => {
            visit(line, &rest);
            return Err("it cannot be read beyond bytes that are not text".into());
        }
        Err(error) if !error.is_io() => return Err(format!("not valid JSON: {error}").into()),
        other => other?,
    }
    Ok(())
}
