import secrets
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest


@pytest.fixture
def board(client):
    name = f"client-{secrets.token_hex(4)}"
    client.put_board(name, operator="sum", segments=["region"])
    return name


class FaultInjectingProxy(HTTPServer):
    """Proxies to `target_url`. Each function in `faults` handles one request, and may call `forward`."""

    def __init__(self, target_url):
        super().__init__(("127.0.0.1", 0), ProxyHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.target_url = target_url
        self.faults = []
        self.requests = []


class ProxyHandler(BaseHTTPRequestHandler):
    def proxy_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        response = self.server.faults.pop(0)(self) if self.server.faults else self.forward()
        if response is not None:
            self.send_response(response.status_code)
            self.send_header("Retry-After", response.headers.get("Retry-After", ""))
            self.end_headers()
            self.wfile.write(response.content)

    def forward(self, body=None):
        headers = {"Authorization": self.headers["Authorization"]}
        return httpx.request(
            self.command, self.server.target_url + self.path, content=body or self.body, headers=headers
        )

    def log_message(self, *_):
        pass

    do_GET = do_POST = proxy_request


@pytest.fixture
def proxy(server):
    with FaultInjectingProxy(server.url) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.01,))
        thread.start()
        yield proxy
        proxy.shutdown()
        thread.join()
