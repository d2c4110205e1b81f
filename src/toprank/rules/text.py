"""Validation of names, ids and metadata."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from toprank.problem import Problem, build_field_error, quote_value
from toprank.rules import limits

Name = Annotated[str, msgspec.Meta(description="Matches [A-Za-z0-9][A-Za-z0-9_.-]{0,63}.")]
PlayerId = Annotated[str, msgspec.Meta(description="1 to 128 bytes of text.")] | int
Metadata = dict[str, Any]

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# Keys are sorted, so that a retry with a different key order is still the same submission.
_metadata_encoder = msgspec.json.Encoder(order="sorted", decimal_format="number")


def check_name(name: str, field: str) -> str:
    if not _NAME_PATTERN.fullmatch(name):
        raise build_field_error(field, f"must match {_NAME_PATTERN.pattern}, got {quote_value(name)}")
    return name


def check_text(text: str, field: str, max_characters: int) -> str:
    if len(text) > max_characters:
        raise build_field_error(field, f"may have at most {max_characters} characters, got {len(text)}")
    if not text.isprintable() and _CONTROL_CHARACTER_PATTERN.search(text):
        raise build_field_error(field, f"may not contain control characters, got {quote_value(text)}")
    return text


def check_id(value: str | int, field: str) -> str:
    """Validate a player id, submission id or segment value. An integer is converted to a string."""
    text = str(value)
    size = len(text.encode())
    if not 0 < size <= limits.MAX_ID_BYTES:
        raise build_field_error(field, f"must be 1 to {limits.MAX_ID_BYTES} bytes long, got {size}")
    if text in (".", ".."):
        raise build_field_error(field, "may not be '.' or '..', which cannot be a URL path segment")
    return text if text.isprintable() else check_text(text, field, limits.MAX_ID_BYTES)


def check_ids(values: Sequence[str | int], field: str) -> list[str]:
    """`check_id` for a list, with a fast path that validates printable ASCII ids in bulk."""
    texts = list(map(str, values))
    joined = "".join(texts)
    if (
        joined.isascii()
        and joined.isprintable()
        and 2 < min(map(len, texts), default=0) <= max(map(len, texts)) <= limits.MAX_ID_BYTES
    ):
        return texts
    return [check_id(text, f"{field}[{index}]") for index, text in enumerate(texts)]


def encode_metadata(metadata: Metadata | None) -> bytes:
    """Return compact JSON, or b"" if `metadata` is empty or None."""
    if not metadata:
        return b""
    _check_metadata_shape(metadata)
    encoded = _metadata_encoder.encode(metadata)
    if len(encoded) > limits.MAX_METADATA_BYTES:
        raise Problem(
            "too_large", f"`metadata` may be at most {limits.MAX_METADATA_BYTES} bytes, got {len(encoded)}"
        )
    return encoded


def _check_metadata_shape(metadata: Metadata) -> None:
    """Check depth and size breadth-first. Each value encodes to at least one byte, which bounds the work."""
    level: list[Any] = [metadata]
    value_count = 0
    for _ in range(limits.MAX_METADATA_DEPTH):
        value_count += sum(map(len, level))
        if value_count > limits.MAX_METADATA_BYTES:
            raise Problem(
                "too_large",
                f"`metadata` may be at most {limits.MAX_METADATA_BYTES} bytes, got {value_count} "
                "values or more",
            )
        level = [
            child
            for container in level
            for child in (container.values() if isinstance(container, dict) else container)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise build_field_error("metadata", f"may nest at most {limits.MAX_METADATA_DEPTH} levels deep")
