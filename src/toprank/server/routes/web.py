"""Static files: the console, the board page, the API reference and the JavaScript modules."""

from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from toprank.rules.access import Permission
from toprank.server.http import ALLOW_ANY_ORIGIN, Request, Response, build_conditional_response
from toprank.server.router import QueryParameters, Routes

routes = Routes()

_WEB_DIRECTORY = Path(__file__).parents[2] / "web"
_MEDIA_TYPES = {
    ".css": b"text/css; charset=utf-8",
    ".html": b"text/html; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".svg": b"image/svg+xml",
    ".ts": b"text/plain; charset=utf-8",
}
_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)


class _StaticFile:
    def __init__(self, filename: str, *, allows_framing: bool = False) -> None:
        path = _WEB_DIRECTORY / filename
        self._body = path.read_bytes()
        self._etag = b'"%s"' % blake2b(self._body, digest_size=12).hexdigest().encode()
        self._headers = (
            (b"content-type", _MEDIA_TYPES[path.suffix]),
            (
                b"content-security-policy",
                _CONTENT_SECURITY_POLICY
                if allows_framing
                else _CONTENT_SECURITY_POLICY + b"; frame-ancestors 'none'",
            ),
            (b"x-content-type-options", b"nosniff"),
            (b"referrer-policy", b"no-referrer"),
            ALLOW_ANY_ORIGIN,
        )

    async def serve(self, request: Request) -> Response:
        # URLs are unversioned, so browsers must revalidate each time, or they could mix two releases.
        return build_conditional_response(request, self._body, self._etag, self._headers, is_public=True)


class BoardPageQuery(QueryParameters, frozen=True):
    """The page's script reads these. There is no `key`, because proxies log query strings."""

    window: str | None = None
    segment: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 10
    player: str | None = None
    theme: Literal["light", "dark"] | None = None


_BOARD_PAGE = _StaticFile("board/index.html", allows_framing=True)


@routes.add("GET /b/{board}", Permission.NONE)
async def get_board_page(request: Request, board: str, query: BoardPageQuery) -> Response:
    """Returns the same page for every `board`, so that it does not reveal which boards exist."""
    return await _BOARD_PAGE.serve(request)


def _register_static_files() -> None:
    """Registers one route per file, so that no file path is ever built from a request."""
    filename_by_url = {"/": "console/index.html", "/docs": "docs/index.html"}
    for path in _WEB_DIRECTORY.rglob("*"):
        if path.suffix in _MEDIA_TYPES and path.suffix != ".html":
            filename = path.relative_to(_WEB_DIRECTORY).as_posix()
            filename_by_url[f"/{filename}"] = filename
    for url, filename in filename_by_url.items():
        routes.add(f"GET {url}", Permission.NONE)(_StaticFile(filename).serve)


_register_static_files()
