"""Truncates decoded times to the microsecond.

msgspec rounds a longer fraction, which moves 23:59:59.9999999, .NET's end of day, into the next period. The
times are therefore parsed again from their text. Editing the JSON instead would also change ids and metadata.
"""

from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any, get_args

import msgspec
from msgspec import Struct, structs

Truncator = Callable[[Any, bytes | msgspec.Raw], None]


def build_truncator(annotation: Any) -> Truncator | None:
    """Return a function that truncates a struct's times in place, given its JSON. None if it has no times."""
    fields = _get_time_fields(annotation)
    if not fields:
        return None
    # Skipping the other fields allocates nothing for them.
    projection = msgspec.defstruct(
        "TimeFields", [(name, Any, None) for name, _ in fields], rename=dict(fields), gc=False
    )
    decode_projection = msgspec.json.Decoder(projection).decode

    def truncate_times(value: Any, data: bytes | msgspec.Raw) -> None:
        source = None
        for name, _ in fields:
            if (child := getattr(value, name)) is not None:
                source = source or decode_projection(data)
                structs.force_setattr(value, name, _truncate(child, getattr(source, name)))

    return truncate_times


def _truncate(value: Any, source: Any) -> Any:
    """`source` is the untyped JSON value that `value` was decoded from, or None for a field's default."""
    if isinstance(value, datetime) and isinstance(source, str):
        # `fromisoformat` truncates, but rejects RFC 3339's lowercase `z`.
        return datetime.fromisoformat(source.upper())
    if isinstance(source, list):
        return list(map(_truncate, value, source))
    if isinstance(source, dict):
        for name, key in _get_time_fields(value.__class__):
            structs.force_setattr(value, name, _truncate(getattr(value, name), source.get(key)))
    return value


@cache
def _get_time_fields(annotation: Any) -> list[tuple[str, str]]:
    """Return the attribute name and JSON key of each field that contains a time at any depth."""
    fields = (
        structs.fields(annotation) if isinstance(annotation, type) and issubclass(annotation, Struct) else ()
    )
    return [(field.name, field.encode_name) for field in fields if _has_time(field.type)]


def _has_time(annotation: Any) -> bool:
    if isinstance(annotation, type):
        return annotation is datetime or bool(_get_time_fields(annotation))
    return any(map(_has_time, get_args(annotation)))
