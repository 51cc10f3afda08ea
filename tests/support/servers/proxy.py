"""A reverse proxy on loopback, in front of one server of the test's own."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def proxy(port, prefix="", keeps_host=False):
    """Yields its address. With no prefix and `keeps_host`, the server sees what it would of a forwarded port."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            headers = {name: value for name, value in self.headers.items() if keeps_host or name != "Host"}
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                try:
                    upstream.request(self.command, self.path.removeprefix(prefix), body, headers)
                    reply = upstream.getresponse()
                except OSError:
                    return self.send_error(502)
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    self.send_header(name, value)
                with contextlib.suppress(OSError):  # the browser has moved on
                    self.end_headers()
                    self.wfile.write(reply.read())

        do_GET = do_POST = relay

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://localhost:{server.server_port}{prefix}/"
        finally:
            server.shutdown()
