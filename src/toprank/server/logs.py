"""Logging to standard error, with one JSON object per line."""

import logging
from datetime import UTC, datetime

from msgspec import json


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().encode(errors="replace").decode(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info).encode(errors="replace").decode()
        return json.encode(entry).decode()


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    # Below this level httpx would log a webhook's URL, which may be a secret.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("toprank").setLevel(logging.INFO)
    # aiokafka logs every retry of an outage, which toprank reports once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
