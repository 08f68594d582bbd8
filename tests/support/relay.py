"""Stands before a server on loopback, to count what passes and to make it fail."""

import contextlib
import http.client
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Cable:
    """Passes TCP on to the address that is `behind` it when a connection comes."""

    def __init__(self, behind):
        self.behind = behind
        self.stalls_in_large_writes = self.has_stalled = False
        self.sockets = [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self.sockets[0].getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self.sockets[0].accept()
                host, port = self.behind.split(":")
                far = socket.create_connection((host, port))
                self.sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source, target):
        """Once it has stalled, nothing more arrives and nothing is closed."""
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and not self.has_stalled:
                target.sendall(data)
                self.has_stalled |= self.stalls_in_large_writes and len(data) > 30_000
            if not self.has_stalled:
                target.shutdown(socket.SHUT_RDWR)

    def close(self):
        for each in self.sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)


class FaultyRelay(ThreadingHTTPServer):
    """Passes HTTP requests on as they are. `fault(method, path)` may answer in the server's place:
    with a status and a body, or with "hang up"."""

    daemon_threads = True

    def __init__(self, address):
        super().__init__(("127.0.0.1", 0), Passing)
        self.behind = address
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        # The method, the path and the bytes of the larger body, of each.
        self.passed = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class Passing(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if fault == "hang up":
            self.close_connection = True
            return
        if fault:
            status, answer, headers = *fault, []
        else:
            with contextlib.closing(http.client.HTTPConnection(self.server.behind)) as behind:
                asked = {name: value for name, value in self.headers.items() if name != "Expect"}
                behind.request(self.command, self.path, body, asked)
                response = behind.getresponse()
                status, answer, headers = response.status, response.read(), response.getheaders()
            self.server.passed.append((self.command, self.path, max(len(body), len(answer))))
        self.send_response(status)
        for name, value in headers:
            if name.lower() in ("etag", "content-range"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST = do_DELETE = relay
