"""The calls between the primary and a worker."""

from importlib.metadata import version

from msgspec import Struct

from toprank.index.memory.snapshot import LAYOUT_DIGEST
from toprank.server.app import ReadSettings
from toprank.server.http import Headers
from toprank.server.messages import Submit

CODE_VERSION = version("toprank").encode() + LAYOUT_DIGEST
"""A worker loads the code that is installed when it starts, which must match the primary's shared memory."""


class _Call(Struct, tag=True, array_like=True, gc=False):
    pass


class Forward(_Call):
    """A request that the worker has authorized and read completely."""

    method: str
    path: bytes
    query_string: bytes
    headers: dict[bytes, bytes]
    client_address: str
    body: bytes
    request_id: bytes


class ForwardedResponse(Struct, array_like=True, gc=False):
    body: bytes | int
    """An integer identifies a stream."""
    status: int
    headers: Headers
    cache_control: bytes


class ReadChunk(_Call):
    """The result is None at the end of the stream. A chunk is produced only while the client is writable."""

    stream_id: int


class CloseStream(_Call):
    stream_id: int


class SubmitOverSocket(_Call):
    credential: bytes | None
    message: Submit


class GetFullState(_Call):
    pass


class WaitForRepair(_Call):
    board: str


class RequestRanking(_Call):
    board: str
    period: int


PrimaryCall = (
    Forward | ReadChunk | CloseStream | SubmitOverSocket | GetFullState | WaitForRepair | RequestRanking
)


class Start(_Call):
    """Returns once the worker accepts connections. It has the secrets, to keep them off the command line."""

    code_version: bytes
    worker_index: int
    listening_descriptor: int
    heap_descriptor: int
    ring_descriptor: int
    slots_descriptor: int
    names_address: int
    settings: ReadSettings
    epoch: str
    secret: bytes
    idle_timeout_seconds: float
    trusted_proxies: str | None
    tls_paths: tuple[str, str] | None


class GetStats(_Call):
    pass


class ReloadCertificate(_Call):
    pass


class Stop(_Call):
    """The worker finishes the requests in flight, and then exits."""


WorkerCall = Start | GetStats | ReloadCertificate | Stop
