//! The rows of an Arrow file, as `datasets` and pandas write them.

use crate::ffi::Outcome;
use crate::records::{bytes_as_json, Visit};
use arrow_array::cast::AsArray;
use arrow_array::types as of;
use arrow_array::{Array, StructArray};
use arrow_ipc::reader::StreamReader;
use arrow_schema::DataType;
use serde_json::{json, Value};
use std::io::BufRead;

/// The file format is the stream format between this mark, with its padding, and an index.
const FILE_MARK: &[u8] = b"ARROW1";
const MESSAGE_MARK: u8 = 0xff;

pub fn rows(mut bytes: impl BufRead, visit: Visit) -> Outcome<()> {
    let head = bytes.fill_buf()?;
    if head.starts_with(FILE_MARK) {
        let first_message = head.iter().position(|&byte| byte == MESSAGE_MARK);
        bytes.consume(first_message.ok_or("it has no schema")?);
    } else if head.first() != Some(&MESSAGE_MARK) {
        return Err("it is not an Arrow file".into());
    }
    let reader = StreamReader::try_new(bytes, None)?;
    if reader.schema().fields().is_empty() {
        return Ok(());
    }
    let mut number = 0;
    for batch in reader {
        let rows = StructArray::from(batch?);
        for index in 0..rows.len() {
            number += 1;
            if !visit(number, &serde_json::to_vec(&to_json(&rows, index))?) {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn all(items: &dyn Array) -> Value {
    (0..items.len()).map(|at| to_json(items, at)).collect()
}

fn to_json(column: &dyn Array, at: usize) -> Value {
    macro_rules! number {
        ($kind:ident) => {
            column.as_primitive::<of::$kind>().value(at)
        };
    }
    if column.is_null(at) {
        return Value::Null;
    }
    match column.data_type() {
        DataType::Null => Value::Null,
        DataType::Boolean => column.as_boolean().value(at).into(),
        DataType::Int8 => number!(Int8Type).into(),
        DataType::Int16 => number!(Int16Type).into(),
        DataType::Int32 => number!(Int32Type).into(),
        DataType::Int64 => number!(Int64Type).into(),
        DataType::UInt8 => number!(UInt8Type).into(),
        DataType::UInt16 => number!(UInt16Type).into(),
        DataType::UInt32 => number!(UInt32Type).into(),
        DataType::UInt64 => number!(UInt64Type).into(),
        DataType::Float16 => number!(Float16Type).to_f32().into(),
        DataType::Float32 => number!(Float32Type).into(),
        DataType::Float64 => number!(Float64Type).into(),
        DataType::Utf8 => column.as_string::<i32>().value(at).into(),
        DataType::LargeUtf8 => column.as_string::<i64>().value(at).into(),
        DataType::Utf8View => column.as_string_view().value(at).into(),
        DataType::Binary => bytes_as_json(column.as_binary::<i32>().value(at)),
        DataType::LargeBinary => bytes_as_json(column.as_binary::<i64>().value(at)),
        DataType::BinaryView => bytes_as_json(column.as_binary_view().value(at)),
        DataType::List(_) => all(&column.as_list::<i32>().value(at)),
        DataType::LargeList(_) => all(&column.as_list::<i64>().value(at)),
        DataType::FixedSizeList(..) => all(&column.as_fixed_size_list().value(at)),
        // As in Parquet, each object has the keys of all the others in its column.
        DataType::Struct(fields) => (fields.iter().zip(column.as_struct().columns()))
            .map(|(field, member)| (field.name().clone(), to_json(member, at)))
            .filter(|(_, member)| !member.is_null())
            .collect(),
        DataType::Dictionary(..) => {
            let coded = column.as_any_dictionary();
            let key = to_json(coded.keys(), at).as_u64();
            key.map_or(Value::Null, |key| to_json(coded.values(), key as usize))
        }
        // No shape reads such a value, so the row is refused if it needs one.
        other => json!({"arrow_type": other.to_string()}),
    }
}
