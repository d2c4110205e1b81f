"""Parses scores and tiebreakers in formats such as 1,234.5 or 1.234,5 or 1 234,5 or 1:23.456."""

import re
from collections.abc import Sequence
from decimal import Decimal

from toprank.ingest.files.column import Column, FormatDetector
from toprank.ingest.files.durations import parse_duration
from toprank.ingest.files.gaps import PlusValue, SignStats
from toprank.ingest.files.precision import MIN_NOISY_DECIMALS, PrecisionStats, remove_float_noise
from toprank.ingest.files.table import FileImportError, NumericCell, RereadRequiredError
from toprank.problem import Problem, build_field_error, quote_value
from toprank.rules.score import MAX_INT64, MIN_INT64, Number, scale_number, unscale_number


def _compile_number_pattern(decimal_mark: str, group_mark: str) -> re.Pattern[str]:
    group_separator = f"[{group_mark} \u00a0\u2009\u202f'\u2019]"
    # Only commas can separate groups of two digits, as in India. With points, 1.23.456 is a lap time.
    indian_grouping = r"|\d{1,2}(?:,\d{2})+,\d{3}" if group_mark == "," else ""
    grouped = rf"(?!0)(?:\d{{1,3}}(?:{group_separator}\d{{3}})+{indian_grouping})(?:[{decimal_mark}]\d*)?"
    return re.compile(
        rf"[+-]?(?:{grouped}|(?:\d+[{decimal_mark}]?\d*|[{decimal_mark}]\d+)(?:[eE][+-]?\d{{1,4}})?)"
    )


_NUMBER_FORMATS = {
    "point": (".", _compile_number_pattern(".", ",")),
    "comma": (",", _compile_number_pattern(",", ".")),
}
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d{4,5}E\+1[1-8]")
"""Matches a number of 12 or more digits that a spreadsheet has saved in its General format."""
_MAY_HAVE_NOISE = re.compile(rf"[.,]\d{{{MIN_NOISY_DECIMALS}}}")
_FAST_PATH_PATTERNS = {"point": re.compile(r"[0-9.\n-]*"), "comma": re.compile(r"[0-9,\n-]*")}
_UNAMBIGUOUS_POINT = re.compile(r"\.(?:(?!\d{3}\n)|(?<=\d{4}\.)|(?<=[\n-]\.)|(?<=[\n-]0\.))")
_TO_ASCII = {0x2212: "-"} | {code_point: chr(code_point - 0xFEE0) for code_point in range(0xFF01, 0xFF5F)}
"""Translates the Unicode minus sign, and the full-width forms that East Asian keyboards produce."""
_MAX_CELL_CHARACTERS = 100


class NumberColumn(Column):
    """Parses cells into `int` or `Decimal`. If `decimals` is None, `finish_pass` infers it from the values.

    Programs write 1.234 with a decimal point, so until the format is resolved that point is treated as a
    possible thousands separator only if `is_point_ambiguous` is true.
    """

    def __init__(
        self, name: str, decimals: int | None, format_detector: FormatDetector, is_point_ambiguous: bool
    ) -> None:
        super().__init__(name)
        self.explicit_decimals = decimals
        self.decimals = decimals or 0
        self.infers_decimals = decimals is None
        self.has_times = False
        self.bounds = MIN_INT64, MAX_INT64
        self.format_detector = format_detector
        self.is_empty_zero = False
        self.rejects_zero = False
        self.rejects_rounded = False
        self.leader_score: Number | None = None
        """The score that a value with a plus sign is added to. None until a pass has found such a value."""
        self._is_point_ambiguous = is_point_ambiguous
        self._has_noise = False
        self.start_pass()

    def start_pass(self) -> None:
        self.precision_stats = PrecisionStats()
        self.sign_stats = SignStats()

    def record_values(self, lines: Sequence[int], values: Sequence[Number]) -> None:
        """Must receive only valid rows, so that a skipped row does not affect the board's rules."""
        self.precision_stats.add(lines, values)
        self.sign_stats.add(lines, values)

    def finish_pass(self, line_label: str, plus_mode: str | None) -> None:
        """Raises `RereadRequiredError` if the column's statistics change how its cells must be parsed."""
        precision_stats = self.precision_stats
        if self.leader_score is None and self.sign_stats.plus_count:
            self.leader_score = self.sign_stats.find_leader_score(
                self.name, line_label, self.has_times, precision_stats.decimals > 0, plus_mode
            )
            raise RereadRequiredError
        if not self.infers_decimals:
            return
        self.infers_decimals, self.decimals = False, precision_stats.decimals
        if precision_stats.max_magnitude * 10**self.decimals > MAX_INT64:
            line, value = precision_stats.most_precise_cell
            raise FileImportError(
                f"{line_label} {line}: column `{self.name}` has {quote_value(value)}, which needs "
                f"{self.decimals} "
                f"decimals. With so many, {precision_stats.max_magnitude} in {line_label} "
                f"{precision_stats.max_magnitude_line} does not fit 64 bits; round the values, or choose "
                "fewer with --decimals"
            )
        if self._has_noise:
            raise RereadRequiredError

    def set_decimal_mark(self, decimal_mark: str) -> None:
        self.format_detector.set_format(decimal_mark, f"the rest of the file implies {decimal_mark}")

    def read_fast_path(self, cells: Sequence[str]) -> Sequence[Number] | None:
        decimal_mark, joined = self.format_detector.format_name, "\n" + "\n".join(cells) + "\n"
        if not _FAST_PATH_PATTERNS[decimal_mark].fullmatch(joined) or (
            self._removes_noise and _MAY_HAVE_NOISE.search(joined)
        ):
            return None
        is_mark_unresolved = (
            "." in joined and not self.format_detector.is_resolved and set(map(type, cells)) != {NumericCell}
        )
        if is_mark_unresolved and (self._is_point_ambiguous or _UNAMBIGUOUS_POINT.search(joined)):
            return None
        texts = [cell.replace(",", ".") for cell in cells] if "," in joined else cells
        has_decimals = self.decimals or (self.infers_decimals and ("." in joined or "," in joined))
        try:
            values: Sequence[Number] = list(map(Decimal, texts)) if has_decimals else list(map(int, texts))
            self._validate_value(min(values))
            self._validate_value(max(values))
        except (ValueError, ArithmeticError, Problem):
            return None
        return values

    def read_cell(self, cell: str, line: int) -> Number:
        value = self._parse_number(cell, line)
        if self._removes_noise and value.is_finite() and (denoised := remove_float_noise(value)) != value:
            value, self._has_noise = denoised, True
        if "+" in cell[:3] and cell.lstrip(" '").startswith("+"):
            if self.leader_score is None:
                # Check only the 64-bit range: `bounds` cannot be checked until `leader_score` is known.
                scale_number(value.to_integral_value(), 0, self.name)
                return PlusValue(value)
            value += self.leader_score
        self._validate_value(value)
        return value if self.decimals or self.infers_decimals else int(value)

    @property
    def _removes_noise(self) -> bool:
        """Rounding to the board's decimals also removes float noise, but a board with 0 does not round."""
        return self.infers_decimals or self.decimals == 0

    def _validate_value(self, value: Number) -> None:
        scaled = scale_number(
            Decimal(value).to_integral_value() if self.infers_decimals else value, self.decimals, self.name
        )
        min_score, max_score = self.bounds
        if not min_score <= scaled <= max_score:
            name, bound = ("min_score", min_score) if scaled < min_score else ("max_score", max_score)
            limit = unscale_number(bound, self.decimals)
            raise build_field_error(self.name, f"is {value}, and this board's `{name}` is {limit}")
        if self.rejects_zero and not value:
            raise build_field_error(
                self.name, "is a time of zero, which would rank first; pass --verbatim if it is correct"
            )

    def _parse_number(self, cell: str, line: int) -> Decimal:
        if type(cell) is NumericCell:
            return Decimal(cell)
        text = cell.strip().removeprefix("'").translate(_TO_ASCII)
        if not text and self.is_empty_zero:
            return Decimal()
        if not text:
            raise build_field_error(self.name, "is empty")
        values_by_format = {}
        if len(text) <= _MAX_CELL_CHARACTERS:
            sign = text[0] if text[0] in "+-" else ""
            unsigned = text.removeprefix(sign).lstrip()
            if (seconds := self._parse_time(unsigned)) is not None:
                return -seconds if sign == "-" else seconds
            if self.rejects_rounded and _ROUNDED_NUMBER.fullmatch(unsigned):
                hint = "save the file again with a number format, or pass --verbatim"
                raise build_field_error(
                    self.name, f"has {quote_value(cell)}, which a spreadsheet has rounded; {hint}"
                )
            text = sign + unsigned
            for name, (decimal_mark, pattern) in _NUMBER_FORMATS.items():
                if pattern.fullmatch(text):
                    values_by_format[name] = Decimal(
                        re.sub(rf"[^\deE+{decimal_mark}-]", "", text).replace(",", ".")
                    )
        if not values_by_format and text.count(".") > 1 and text[0].isdigit():
            cause = "whose points do not group thousands; a time needs colons, like 1:23.456"
            raise build_field_error(self.name, f"has {quote_value(cell)}, {cause}")
        if not values_by_format:
            raise build_field_error(
                self.name, f"must be a number, or a time like 1:23.456 or 1m 23s, got {quote_value(cell)}"
            )
        if (
            len(values_by_format) == 2
            and "." in text
            and not self._is_point_ambiguous
            and not self.format_detector.is_resolved
        ):
            return values_by_format["point"]
        return self.format_detector.select_value(values_by_format, text, line)

    def _parse_time(self, text: str) -> Decimal | None:
        seconds = parse_duration(text, self.has_times)
        if seconds is not None and not self.format_detector.is_resolved and ("," in text or "." in text):
            self.set_decimal_mark("comma" if "," in text else "point")
        if seconds is not None and not self.has_times:
            self.has_times = True
            raise RereadRequiredError  # Cells such as 5m are durations only if `has_times` is true.
        return seconds
