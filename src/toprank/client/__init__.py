"""The Python client. It imports no server modules."""

from toprank.client.clients import AsyncClient, Client
from toprank.client.error import ToprankError
from toprank.client.responses import BatchReceipt, Entry, Page, Receipt, Session
from toprank.client.scores import Score

__all__ = [
    "AsyncClient",
    "BatchReceipt",
    "Client",
    "Entry",
    "Page",
    "Receipt",
    "Score",
    "Session",
    "ToprankError",
]
