"""A board's definition in the API: its fields, their validation, and the changes that are allowed."""

from base64 import b64decode
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import Annotated, Literal
from urllib.parse import urlsplit
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from msgspec import Meta, Struct, field

from toprank.problem import Problem, build_field_error, quote_value
from toprank.rules import limits
from toprank.rules.period import get_schedule
from toprank.rules.score import Number, scale_number
from toprank.rules.text import Name, check_name, check_text
from toprank.rules.times import MAX_TIME, MIN_TIME, AwareDatetime, check_datetime, to_datetime

Order = Literal["desc", "asc"]
Decimals = Annotated[int, Meta(ge=0, le=limits.MAX_DECIMALS)]
GraceSeconds = Annotated[int, Meta(ge=0, le=limits.MAX_GRACE_SECONDS)]
PositiveCount = Annotated[int, Meta(ge=1, le=1_000_000_000)]

CRON_BY_NAME = {
    "all": None,
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "weekly": "0 0 * * 1",
    "monthly": "0 0 1 * *",
    "yearly": "0 0 1 1 *",
}


class Tiebreaker(Struct, forbid_unknown_fields=True):
    name: Name
    order: Order = "desc"
    decimals: Decimals = 0


class WindowDefinition(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A `cron` schedule, a fixed `start` and `end`, or both. With neither, `name` is a built-in window."""

    name: Name
    cron: Annotated[str, Meta(max_length=200)] | None = None
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None
    grace_seconds: GraceSeconds | None = None

    @property
    def is_built_in(self) -> bool:
        return self.cron is None and self.start is None and self.end is None

    @property
    def effective_cron(self) -> str | None:
        return CRON_BY_NAME[self.name] if self.is_built_in else self.cron


class Webhook(Struct, forbid_unknown_fields=True, omit_defaults=True):
    url: Annotated[str, Meta(max_length=2000)]
    secret: Annotated[str, Meta(min_length=1, max_length=200)] | None = None

    def get_signing_key(self) -> bytes:
        """Return the decoded base64 after a `whsec_` prefix (Standard Webhooks), or else the raw secret."""
        secret = (self.secret or "").encode()
        if not secret.startswith(b"whsec_"):
            return secret
        encoded = secret.removeprefix(b"whsec_")
        with suppress(ValueError):
            if key := b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True):
                return key
        raise build_field_error("webhook.secret", "starts with whsec_, so the rest must be base64")


class Definition(Struct, forbid_unknown_fields=True):
    """The rules of a board. Every field is optional, so `{}` is valid."""

    title: str | None = None
    operator: Literal["best", "sum", "latest"] = "best"
    order: Order = "desc"
    decimals: Decimals = 0
    format: Literal["number", "time"] = "number"
    tiebreakers: Annotated[list[Tiebreaker], Meta(max_length=limits.MAX_TIEBREAKERS)] = []
    ties: Literal["earliest", "shared"] = "earliest"
    windows: Annotated[list[str | WindowDefinition], Meta(min_length=1, max_length=limits.MAX_WINDOWS)] = (
        field(default_factory=lambda: ["all"])
    )
    timezone: str = "UTC"
    grace_seconds: GraceSeconds = 60
    keep_periods: Annotated[int, Meta(ge=0, le=1_000_000_000)] | None = None
    segments: Annotated[list[Name], Meta(max_length=limits.MAX_SEGMENTS)] = []
    min_score: Number | None = None
    max_score: Number | None = None
    max_per_minute: PositiveCount | None = None
    max_attempts: PositiveCount | None = None
    review_beyond: Number | None = None
    client_writes: bool = False
    public: bool = False
    shards: Annotated[int, Meta(ge=1, le=limits.MAX_SHARDS)] = 1
    webhook: Webhook | None = None

    def list_window_definitions(self) -> list[WindowDefinition]:
        return [WindowDefinition(window) if isinstance(window, str) else window for window in self.windows]

    def get_scaled_value(self, field_name: Literal["min_score", "max_score", "review_beyond"]) -> int | None:
        value: Number | None = getattr(self, field_name)
        return None if value is None else scale_number(value, self.decimals, field_name)


def check_definition(definition: Definition, now: int) -> None:
    """Validate the constraints that the field types cannot express."""
    check_text(definition.title or "", "title", 200)
    if definition.timezone not in _get_timezones():
        raise build_field_error(
            "timezone", f"must be an IANA name like 'Europe/Berlin', got {quote_value(definition.timezone)}"
        )
    windows = definition.list_window_definitions()
    _check_names([window.name for window in windows], "windows")
    _check_names([tiebreaker.name for tiebreaker in definition.tiebreakers], "tiebreakers")
    _check_names(definition.segments, "segments")
    for index, window in enumerate(windows):
        _check_window(window, f"windows[{index}]", definition.timezone, now)
    min_score, max_score = definition.get_scaled_value("min_score"), definition.get_scaled_value("max_score")
    if min_score is not None and max_score is not None and min_score > max_score:
        raise build_field_error("min_score", f"must not exceed `max_score`, got {definition.min_score}")
    definition.get_scaled_value("review_beyond")
    if definition.webhook:
        _check_url(definition.webhook.url)
        definition.webhook.get_signing_key()


def list_breaking_changes(old: Definition, new: Definition) -> list[str]:
    """Describe each change in `new` that alters the meaning of scores stored under `old`."""
    names = ("operator", "order", "decimals", "tiebreakers", "timezone", "shards")
    changes = [f"changes `{name}`" for name in names if getattr(old, name) != getattr(new, name)]
    schedules = {window.name: _get_schedule_fields(window) for window in new.list_window_definitions()}
    for window in old.list_window_definitions():
        if window.name not in schedules:
            changes.append(f"leaves out the window {window.name!r}")
        elif schedules[window.name] != _get_schedule_fields(window):
            changes.append(f"changes the schedule of the window {window.name!r}")
    return changes + [f"leaves out the segment {name!r}" for name in old.segments if name not in new.segments]


def list_dropped_protections(old: Definition, new: Definition, sent_fields: Collection[str]) -> list[str]:
    """List the fields that protect a board's results, and that `new` weakens only by omitting them."""
    names = ("webhook", "min_score", "max_score", "max_per_minute", "max_attempts", "review_beyond")
    weakened = [name for name in names if getattr(old, name) is not None and getattr(new, name) is None]
    if new.grace_seconds < old.grace_seconds:  # Periods would close early, which cannot be undone.
        weakened.append("grace_seconds")
    old_grace_seconds = {window.name: window.grace_seconds or 0 for window in old.list_window_definitions()}
    weakened += [
        f"windows[{index}].grace_seconds"
        for index, window in enumerate(new.list_window_definitions())
        if window.grace_seconds is None and new.grace_seconds < old_grace_seconds.get(window.name, 0)
    ]
    return [name for name in weakened if name not in sent_fields]


def _get_schedule_fields(window: WindowDefinition) -> tuple[object, ...]:
    return window.effective_cron, window.start, window.end


@cache
def _get_timezones() -> set[str]:
    # "localtime" can be a different zone on each server.
    return available_timezones() - {"localtime"}


def _check_names(names: list[str], field_path: str) -> None:
    for index, name in enumerate(names):
        check_name(name, f"{field_path}[{index}]")
        if name in names[:index]:
            raise build_field_error(field_path, f"contains {name!r} twice")


def _check_window(window: WindowDefinition, field_path: str, timezone: str, now: int) -> None:
    if window.is_built_in and window.name not in CRON_BY_NAME:
        built_in_names = ", ".join(CRON_BY_NAME)
        raise build_field_error(
            field_path,
            f"must be one of {built_in_names}, or have `cron` or `start` and `end`, got {window.name!r}",
        )
    start = check_datetime(window.start, f"{field_path}.start") if window.start else MIN_TIME
    end = check_datetime(window.end, f"{field_path}.end") if window.end else MAX_TIME
    if start >= end:
        raise build_field_error(f"{field_path}.end", "must be after `start`")
    if window.cron is None:
        return
    if len(window.cron.split()) != 5:
        raise build_field_error(
            f"{field_path}.cron", f"must have five fields, got {quote_value(window.cron)}"
        )
    try:
        CronSim(window.cron, to_datetime(now))
        get_schedule(window.cron, timezone).get_interval(now)
    except (CronSimError, ValueError, Problem) as error:
        raise build_field_error(f"{field_path}.cron", f"is not a valid schedule: {error}") from None


def _check_url(url: str) -> None:
    check_text(url, "webhook.url", 2000)
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise build_field_error("webhook.url", "must be an http:// or https:// URL")
