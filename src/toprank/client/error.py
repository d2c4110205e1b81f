"""The exception that the client raises, and the subclasses that the CLI distinguishes."""


class ToprankError(Exception):
    """A failed API call. `status` is the HTTP status, or None if there was no response."""

    def __init__(
        self, status: int | None, code: str, detail: str, retry_after_seconds: float | None = None
    ) -> None:
        super().__init__(status, code, detail, retry_after_seconds)
        self.status = status
        self.code = code
        self.detail = detail
        self.retry_after_seconds = retry_after_seconds

    def __str__(self) -> str:
        return f"{self.detail} ({self.code})"


class ConnectError(ToprankError):
    """An `unreachable` error: no connection could be opened."""


class TlsError(ToprankError):
    """An `unreachable` error: TLS failed."""
