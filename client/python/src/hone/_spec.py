"""Keyword arguments as a JobSpec. Its descriptor gives the keys, and the server checks ranges."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldOptions

from hone._error import Error, Problems
from hone._rewards import as_functions, name_of
from hone.v1 import job_spec_pb2
from hone.v1.job_spec_pb2 import JobSpec, Key

_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0"], False),
}


def _key_of(field: Any) -> Key:
    # Parsed again, as the pure-Python runtime read the options before it knew the extension.
    options = FieldOptions.FromString(field.GetOptions().SerializeToString())
    key: Key = options.Extensions[job_spec_pb2.key]
    return key


_FIELDS = {
    name: field
    for field in JobSpec.DESCRIPTOR.fields
    for name in (field.name, *_key_of(field).alias)
}


def by_field_name(keys: Mapping[str, object], problems: Problems) -> dict[str, object]:
    """Resolves aliases, and leaves out what is None."""
    names: dict[str, str] = {}
    for name, value in keys.items():
        with problems.under(name):
            field = _FIELDS.get(name.replace("-", "_"))
            if field is None:
                close = difflib.get_close_matches(name, _FIELDS, n=1)
                raise Error("unknown key" + (f"; did you mean {close[0]}?" if close else ""))
            if value is not None and names.setdefault(field.name, name) != name:
                raise Error(f"it is the same key as {names[field.name]}; give one of them")
    return {field: keys[name] for field, name in names.items()}


def assign(spec: JobSpec, name: str, value: object) -> None:
    field = _FIELDS[name]
    try:
        if name == "reward_funcs":
            spec.reward_funcs.extend(map(name_of, as_functions(value)))
        elif name in ("loss_weights", "reward_weights") and not isinstance(value, str):
            getattr(spec, name).extend(repr(_to_number(weight)) for weight in value)  # type: ignore[attr-defined]
        elif isinstance(field.default_value, list):
            is_switch = name in ("fsdp", "sharded_ddp") and isinstance(value, bool)
            getattr(spec, name).extend(_to_list(str(value).lower() if is_switch else value))
        elif field.type == FieldDescriptor.TYPE_BOOL:
            setattr(spec, name, _to_bool(value))
        elif field.type == FieldDescriptor.TYPE_INT64:
            setattr(spec, name, _to_integer(value))
        elif field.type == FieldDescriptor.TYPE_DOUBLE:
            setattr(spec, name, _to_number(value))
        else:
            setattr(spec, name, _to_text(name, _key_of(field), value))
    except (TypeError, ValueError, OverflowError) as error:
        # Out of range, not UTF-8, or not fit for JSON.
        raise Error(str(error)) from None


def _to_bool(value: object) -> bool:
    if str(value).lower() not in _BOOLEANS:
        raise Error(f"expected True or False, got {value!r}")
    return _BOOLEANS[str(value).lower()]


def _to_number(value: Any) -> float:
    """Takes text too, as PyYAML reads `2e-4` as such."""
    try:
        if not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise Error(f"expected a number, got {value!r}")


def _to_integer(value: Any) -> int:
    number = _to_number(value)
    if not number.is_integer():
        raise Error(f"expected a whole number, got {value!r}")
    try:
        # Exact, where the float is not.
        return int(value)
    except ValueError:
        return int(number)


def _to_list(value: object) -> list[str]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items: list[Any] = list(value) if is_collection else [value]  # type: ignore[call-overload]
    if not all(isinstance(item, str) for item in items):
        raise Error(f"expected a list of strings, got {value!r}")
    return " ".join(items).replace(",", " ").split()


def _to_text(name: str, key: Key, value: object) -> str:
    if key.json and isinstance(value, Mapping):
        return json.dumps(dict(value), allow_nan=False)
    if key.json_list and isinstance(value, Mapping | list | tuple):
        return json.dumps(value, allow_nan=False)
    takes_boolean = "true" in key.choices or name in ("hub_token", "resume_from_checkpoint")
    if takes_boolean and str(value).lower() in _BOOLEANS:
        return "true" if _to_bool(value) else "false"
    # YAML 1.1 reads the `no` of `save_strategy: no` as False.
    if value is False and "no" in key.choices:
        return "no"
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str):
        expected = "a dict" if key.json else "a list of dicts" if key.json_list else "a string"
        raise Error(f"expected {expected}, got {type(value).__name__}")
    return value
