"""Servers on loopback that the tests start for themselves: S3, and proxies that misbehave."""

import http.client
import socket
import socketserver
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "a-secret-for-tests"


@contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class Store(ThreadingHTTPServer):
    """The front of an S3 server. It counts what is fetched, and `fault` may spoil any request."""

    def __init__(self, backend_port):
        super().__init__(("127.0.0.1", 0), _Forwarding)
        self.backend_port = backend_port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # the method, the path and the bytes of the answer
        self.fault = lambda method, path: None  # or a status, or "reset"
        self.options = {
            "key": "test",
            "secret": SECRET,
            "endpoint_url": self.endpoint,
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }
        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.bucket}"

    @property
    def files(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    @property
    def fetched(self):
        return sum(size for method, _, size in self.requests if method == "GET")


class _Forwarding(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if fault == "reset":
            self.connection.shutdown(socket.SHUT_RDWR)
        elif fault is not None:
            self.send_response(fault)
            self.send_header("Content-Length", "0")
            self.end_headers()
        else:
            self.relay(body)

    def relay(self, body):
        backend = http.client.HTTPConnection("127.0.0.1", self.server.backend_port)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        backend.request(self.command, self.path, body, headers)
        answer = backend.getresponse()
        content = answer.read()
        backend.close()
        self.server.requests.append((self.command, self.path, len(content)))
        self.send_response_only(answer.status)
        for header in answer.getheaders():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
    protocol_version = "HTTP/1.1"  # or a client that sends "Expect: 100-continue" waits a second

    def log_message(self, *_):
        pass


@contextmanager
def object_store(monkeypatch):
    """With an empty bucket. A client that is given no options has no credentials, and nowhere else to go."""
    from moto.server import ThreadedMotoServer

    backend = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    backend.start()
    try:
        with serving(Store(backend.get_host_and_port()[1])) as store:
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint)
            store.files.mkdir(store.bucket)
            yield store
    finally:
        backend.stop()


@contextmanager
def s3_process():
    """The endpoint of an S3 server apart from this process, for clients that hold the GIL."""
    script = (
        "import logging, sys; from moto.server import ThreadedMotoServer;"
        "logging.disable(); server = ThreadedMotoServer('127.0.0.1', 0, verbose=False);"
        "server.start(); print(server.get_host_and_port()[1], flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def slow_proxy(port, bytes_a_second):
    """A TCP proxy whose answers come at this rate."""

    def pump(source, sink, seconds_a_byte):
        with suppress(OSError):
            while chunk := source.recv(1 << 15):
                time.sleep(len(chunk) * seconds_a_byte)
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as backend:
                threading.Thread(target=pump, args=(self.request, backend, 0), daemon=True).start()
                pump(backend, self.request, 1 / bytes_a_second)

    return serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
