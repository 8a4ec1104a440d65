"""A proxy in front of the tests' S3 server, which can throttle, refuse or hold requests."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class S3Proxy(ThreadingHTTPServer):
    """`interfere(method, path)` may return `(status, code)` to answer with. A context manager.

    `requests` has the method, the path and the size of the answer of each that was passed on.
    """

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target_port = s3.port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.interfere = lambda method, path: None
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill their clients in mid-request."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if refusal := self.server.interfere(self.command, self.path):
            status, content = refusal[0], f"<Error><Code>{refusal[1]}</Code></Error>".encode()
            headers = {"Content-Length": str(len(content))}
        else:
            status, headers, content = self._pass_on(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def _pass_on(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.target_port, timeout=120)
        try:
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            content = answer.read()
        finally:
            connection.close()
        self.server.requests.append((self.command, self.path, len(content)))
        headers = {
            name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"
        }
        return answer.status, {"Content-Length": str(len(content)), **headers}, content

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _serve
