"""A webhook receiver on loopback."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.faults.history import Delivery


@contextmanager
def run_webhook_receiver(deliveries):
    """Yield the receiver's URL, and append each posted webhook to `deliveries`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            # The sender may be killed during the request.
            with suppress(OSError, ValueError):
                event = json.loads(self.rfile.read(int(self.headers["content-length"])))
                deliveries.append(Delivery(self.headers["webhook-id"], time.time(), event))
                self.send_response(204)
                self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
