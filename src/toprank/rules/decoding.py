"""Decodes request JSON into typed values, or raises a `Problem` that names the field and the cause."""

import re
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, inspect

from toprank.problem import Problem, quote_value
from toprank.rules.truncation import Truncator, build_truncator

T = TypeVar("T")

encode_json = msgspec.json.Encoder(decimal_format="number").encode

_MAX_REPARSED_BYTES = 64 * 1024
_ERROR_PATH_PATTERN = re.compile(r"(.*) - at `\$\.?([\w.\[\]]{1,200})`", re.DOTALL)
_TYPE_NAMES = {
    "str": "a string",
    "int": "an integer",
    "float": "a number",
    "decimal": "a number",
    "bool": "true or false",
    "array": "an array",
    "object": "an object",
    "datetime": "an RFC 3339 time with a zone, like 2027-01-04T10:30:00Z",
}


def decode_json(data: bytes | msgspec.Raw, target_type: type[T]) -> T:
    decode_value, truncate_times = _get_decoder(target_type)  # type: ignore[arg-type]
    try:
        value: T = decode_value(data)
        if truncate_times:
            truncate_times(value, data)
    except msgspec.ValidationError as error:
        raise convert_validation_error(error, target_type, _parse_untyped(data)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Problem("malformed", f"expected JSON in UTF-8: {error}") from None
    except RecursionError:
        raise Problem("malformed", "the JSON is nested too deeply") from None
    except ArithmeticError:
        raise Problem("invalid", "a number's exponent is too large") from None
    return value


def convert_validation_error(error: msgspec.ValidationError, target_type: Any, source: object) -> Problem:
    """`source` is the input as untyped values. The message quotes the invalid value from it."""
    # msgspec exposes the cause and the path only in the message text.
    match = _ERROR_PATH_PATTERN.fullmatch(str(error))
    cause, path = match.groups() if match else (str(error), "")
    prefix = f"{path}." if path else ""
    if match := re.fullmatch(r"Object missing required field `(.*)`", cause):
        return Problem("invalid", f"`{prefix}{match[1]}` is required")
    if match := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        return Problem(
            "invalid", f"unknown field `{prefix}{match[1][:130]}`{_describe_choices(target_type, path)}"
        )
    subject = f"`{path}`" if path else "the JSON value"
    if path.endswith("[...]"):
        subject = f"each value of `{path.removesuffix('[...]')}`"
    value = _get_value(source, path)
    if cause.startswith(("Invalid enum value", "Invalid value")):
        actual = "" if value is UNSET else f", {_format_value(value)}"
        return Problem(
            "invalid", f"{subject} has an unknown value{actual}{_describe_choices(target_type, path)}"
        )
    return Problem("invalid", f"{subject} {_describe_violation(cause, value)}")


def _describe_violation(cause: str, value: object) -> str:
    actual = "" if value is UNSET else f", got {_format_value(value)}"
    if match := re.fullmatch(r"Expected `(\w+)` of length ([<>])= (\d+)", cause):
        bound = "may have at most" if match[2] == "<" else "must have at least"
        unit = ("character" if match[1] == "str" else "item") + ("" if match[3] == "1" else "s")
        return f"{bound} {match[3]} {unit}" + (f", got {len(value)}" if isinstance(value, Sized) else "")
    if match := re.fullmatch(r"Expected `\w+` ([<>])= (\S+)", cause):
        return f"must be at {'most' if match[1] == '<' else 'least'} {match[2]}{actual}"
    if match := re.fullmatch(r"Expected `([\w |]+)`(?:, got `(\w+)`)?", cause):
        if match[2] and not actual:
            actual = f", got {_TYPE_NAMES.get(match[2], match[2])}"
        names = match[1].replace("int | decimal", "decimal").removesuffix(" | null").split(" | ")
        return f"must be {' or '.join(_TYPE_NAMES.get(name, name) for name in names)}{actual}"
    if cause.startswith(("Invalid RFC3339", "Expected `datetime`")):
        return f"must be {_TYPE_NAMES['datetime']}{actual}"
    if cause == "Invalid decimal string":
        return f"must be a number{actual}; send a time as seconds: 83.456 for 1:23.456"
    return f"is {'out of range' if 'out of range' in cause else 'invalid'}{actual}"


def _parse_untyped(data: bytes | msgspec.Raw) -> object:
    """Return UNSET if `data` is too large to parse again, or is malformed after the invalid value."""
    if len(data) <= _MAX_REPARSED_BYTES:
        with suppress(ValueError, RecursionError, ArithmeticError):
            return _get_decoder(Any)[0](data)
    return UNSET


def _get_value(source: Any, path: str) -> object:
    """Return UNSET if `path` does not identify a single value: msgspec writes every dict key as `[...]`."""
    with suppress(LookupError, TypeError):
        for key in re.findall(r"\w+", path):
            source = source[int(key) if key.isdecimal() else key]
        return UNSET if "[...]" in path else source
    return UNSET


def _format_value(value: object) -> str:
    if isinstance(value, list | dict):
        return _TYPE_NAMES["array" if isinstance(value, list) else "object"]
    return (
        quote_value(value) if isinstance(value, str) else quote_value(encode_json(value).decode()).strip("'")
    )


@lru_cache(maxsize=256)  # Every item of a batch may have the same error.
def _describe_choices(target_type: Any, path: str) -> str:
    match list(_iterate_choices(inspect.type_info(target_type), tuple(re.findall(r"[^\W\d]\w*", path)))):
        case [names]:
            return f"; allowed: {', '.join(names) or 'none'}"
    return ""


def _iterate_choices(type_info: inspect.Type, path: tuple[str, ...]) -> Iterator[list[str]]:
    """Yield the field names or literal values of each type that `path` can refer to."""
    match type_info:
        case inspect.Metadata(type=inner) | inspect.CollectionType(item_type=inner):
            yield from _iterate_choices(inner, path)
        case inspect.UnionType(types=[inspect.StructType(tag_field=tag_field), *_]) if path == (tag_field,):
            yield [str(member.tag) for member in type_info.types if isinstance(member, inspect.StructType)]
        case inspect.UnionType():
            for member in type_info.types:
                yield from _iterate_choices(member, path)
        case inspect.StructType() if path:
            for field in type_info.fields:
                if field.encode_name == path[0]:
                    yield from _iterate_choices(field.type, path[1:])
        case inspect.StructType():
            yield [field.encode_name for field in type_info.fields]
        case inspect.LiteralType():
            yield list(map(str, type_info.values))


@cache
def _get_decoder(target_type: Any) -> tuple[Callable[[bytes | msgspec.Raw], Any], Truncator | None]:
    # Floats are decoded as `Decimal`, so that numbers in metadata round-trip exactly.
    return msgspec.json.Decoder(target_type, float_hook=Decimal).decode, build_truncator(target_type)
