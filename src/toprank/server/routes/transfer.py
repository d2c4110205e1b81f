"""Exports and backups. An aborted response lacks the final HTTP chunk, so clients detect the truncation."""

from toprank.engine.export.exporter import ExportQuery
from toprank.engine.export.formats import FORMATS
from toprank.engine.runtime.spool import Chunks
from toprank.rules.access import Permission
from toprank.server.http import ALLOW_ANY_ORIGIN, PrimaryRequest, Response
from toprank.server.router import Routes

routes = Routes()

_GZIP_MEDIA_TYPE = "application/gzip"


@routes.add(
    "GET /v1/boards/{board}/export", Permission.KEY, response_types={200: "text/csv, application/x-ndjson"}
)
async def export_view(request: PrimaryRequest, board: str, query: ExportQuery) -> Response:
    """A whole view as of one point in time, as CSV or JSON Lines"""
    engine = request.engine
    chunks = await engine.exporter.start(engine.catalog.get_state(board), query)
    return _build_download_response(chunks, FORMATS[query.format].media_type, f"{board}.{query.format}")


@routes.add("POST /v1/backup", Permission.ROOT, operation_id="backup", response_types={200: _GZIP_MEDIA_TYPE})
async def create_backup(request: PrimaryRequest) -> Response:
    """Everything in the store as of one point in time, secrets included, for `toprank restore`"""
    return _build_download_response(
        await request.engine.backups.start(request.caller), _GZIP_MEDIA_TYPE, "toprank.backup"
    )


def _build_download_response(chunks: Chunks, media_type: str, filename: str) -> Response:
    headers = (
        (b"content-type", media_type.encode()),
        (b"content-disposition", f'attachment; filename="{filename}"'.encode()),
        ALLOW_ANY_ORIGIN,
    )
    return Response(chunks, 200, headers)
