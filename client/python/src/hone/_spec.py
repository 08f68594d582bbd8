"""Keyword arguments as a JobSpec. Its descriptor gives the keys, and the server checks ranges."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldOptions

from hone._error import Error, Problems
from hone._progress import warn
from hone._rewards import as_functions, name_of
from hone._tables import TABLES
from hone.v1 import job_spec_pb2
from hone.v1.job_spec_pb2 import JobSpec, Key

_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0"], False),
}

_LISTS_OF_SIZES = ("vision_tower_aux_token_len_list", "query_num_list")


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


_FOREIGN = {name: keys for keys in TABLES["foreign_keys"] for name in keys["names"]}


def field_name(key: str) -> str:
    """The same for every name of one key."""
    plain = key.strip().lower().replace("-", "_")
    return _FIELDS[plain].name if plain in _FIELDS else plain


def by_field_name(keys: Mapping[str, object], problems: Problems) -> dict[str, object]:
    """Resolves aliases, and leaves out what is None and Trainer's keys that change nothing."""
    names: dict[str, str] = {}
    for name, value in keys.items():
        with problems.under(name):
            field = field_name(name)
            if field in _FOREIGN:
                _judge_foreign(field, value)
            elif field not in _FIELDS:
                raise Error("unknown key" + _advice(field))
            elif value is not None and names.setdefault(field, name) != name:
                raise Error(f"it is the same key as {names[field]}; give one of them")
    return {field: keys[name] for field, name in names.items()}


def _judge_foreign(key: str, value: object) -> None:
    keys = _FOREIGN[key]
    if not keys["refused"] and value is not None:
        warn(f"{key} has no effect: {keys['reason']}")
    if keys["refused"] and not _is_harmless(value, keys["harmless"]):
        raise Error(f"it is not supported: {keys['reason']}")


def _is_harmless(value: object, harmless: list[str]) -> bool:
    if isinstance(value, list | tuple) and len(value) == 1:
        return _is_harmless(value[0], harmless)
    if isinstance(value, list | tuple | Mapping):
        return not value
    text = str(value).lower()
    return text in ("", "none", "off", *harmless) or _BOOLEANS.get(text) is False


def _advice(key: str) -> str:
    if key in TABLES["ways_instead"]:
        return f"; {TABLES['ways_instead'][key]}"
    close = difflib.get_close_matches(key, [*_FIELDS, *_FOREIGN], n=1)
    meant = TABLES["synonyms"].get(key) or next(iter(close), None)
    return f"; did you mean {meant}?" if meant else ""


def assign(spec: JobSpec, name: str, value: object) -> None:
    field = _FIELDS[name]
    try:
        if name == "reward_funcs":
            spec.reward_funcs.extend(map(name_of, as_functions(value)))
        elif name in ("loss_weights", "reward_weights") and not isinstance(value, str):
            getattr(spec, name).extend(repr(_to_number(weight)) for weight in value)  # type: ignore[attr-defined]
        elif name == "trainable_token_indices" and not isinstance(value, str):
            ids = [str(_to_integer(one)) for one in value]  # type: ignore[attr-defined]
            spec.trainable_token_indices.extend(ids or ["none"])
        elif name in _LISTS_OF_SIZES and not isinstance(value, str):
            getattr(spec, name).extend(str(_to_integer(size)) for size in value)  # type: ignore[attr-defined]
        elif isinstance(field.default_value, list):
            is_switch = name in ("fsdp", "sharded_ddp") and isinstance(value, bool)
            getattr(spec, name).extend(
                _to_list(str(value).lower() if is_switch else value, _key_of(field).verbatim)
            )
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


def _to_list(value: object, is_verbatim: bool) -> list[str]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items: list[Any] = list(value) if is_collection else [value]  # type: ignore[call-overload]
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    if not all(isinstance(item, str) for item in items):
        raise Error(f"expected a list of strings, got {value!r}")
    if is_verbatim and is_collection:
        return items
    return [part for item in items for part in _split(item, "," if is_verbatim else ", ")]


def _split(text: str, separators: str) -> list[str]:
    """At those that stand outside brackets, as a regular expression has them."""
    parts, depth = [""], 0
    for letter in text:
        depth = max(depth + (letter in "([{") - (letter in ")]}"), 0)
        if depth == 0 and letter in separators:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in parts if part.strip()]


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
    # A Job stands for its result.
    value = getattr(value, "reference", value)
    if not isinstance(value, str):
        expected = "a dict" if key.json else "a list of dicts" if key.json_list else "a string"
        raise Error(f"expected {expected}, got {type(value).__name__}")
    return value
