"""Files on a web server, and the secrets in their URLs."""

import io
import socket
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scalerfm._io import urls, without_secrets
from scalerfm._runtime import Workspace
from scalerfm._tables import open_source
from servers import SECRET, serving

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")

SIGNED = f"?X-Amz-Credential={SECRET}%2F2024/k=v/s3&X-Amz-Signature=a%3Ab.parquet"


def parquet(*values):
    pq.write_table(pa.table({"x": values}), file := io.BytesIO(), compression="none")
    return file.getvalue()


class Handler(BaseHTTPRequestHandler):
    """It ignores ranges, and tells a file's size unless the server is `chunked`."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server = self.server
        server.paths.add(self.path)
        body = server.body(self.path) if callable(server.body) else server.body
        self.send_response(server.statuses.get(self.command, 200))
        if server.chunked:
            self.send_header("Transfer-Encoding", "chunked")
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        else:
            self.send_header("Content-Length", len(body))
        for header in server.headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(urls, "_PAUSES", (0, 0, 0))
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        vars(server).update(body=parquet(1, 2), headers={}, statuses={}, chunked=False, paths=set())
        server.url = f"http://{SECRET}@127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        yield server


def whole(source):
    blocks = source.read(source.names, Workspace().runner)
    return pa.concat_tables(table for _, table in blocks).to_pydict()


def read(data):
    with Workspace() as workspace:
        return whole(open_source(data, workspace))


def assert_fails(data, kind, message):
    with pytest.raises(kind, match=message) as caught:
        read(data)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("name", "body"),
    [("a.CSV", b"x\n1\n2\n"), ("a.jsonl", b'{"x": 1}\n{"x": 2}'), ("a.parquet", parquet(1, 2))],
    ids=["csv", "json lines", "parquet"],
)
def test_presigned_urls_are_sent_as_signed_and_read_by_their_paths(name, body, chunked, web):
    vars(web).update(body=body, chunked=chunked, headers={"ETag": '"1"'}, statuses={"HEAD": 403})
    paths = [f"/year={year}/{name}{SIGNED}" for year in (2023, 2024)]
    assert read(web.url + paths[0]) == {"x": [1, 2]}
    both = read([web.url + path for path in paths])
    assert both == {"x": [1, 2, 1, 2], "year": [2023, 2023, 2024, 2024]}
    assert web.paths == set(paths)


@pytest.mark.parametrize("header", ["Last-Modified", "ETag", "Content-MD5", "Digest"])
def test_a_change_shows_in_any_header(header, web):
    web.headers = {"ETag": 'W/"weak"', header: "Mon, 01 Jan 2024 00:00:00 GMT"}
    source = open_source(f"{web.url}/a.parquet", Workspace())
    web.body, web.headers[header] = parquet(3, 4), "Tue, 02 Jan 2024 00:00:00 GMT"
    with pytest.raises(OSError, match=r"\.\.\.@.*a\.parquet changed while it was in use"):
        whole(source)


def test_a_file_without_a_version_keeps_the_rows_that_it_had(web):
    with Workspace() as workspace:
        source = open_source(f"{web.url}/a.parquet", workspace)
        web.body = parquet(3, 4)
        assert whole(source) == {"x": [1, 2]}


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("statuses", "kind", "message"),
    [
        ({"HEAD": 403, "GET": 403}, PermissionError, "403"),
        ({"HEAD": 401, "GET": 401}, PermissionError, "401"),
        ({"GET": 403}, PermissionError, "403"),
        ({"HEAD": 400, "GET": 400}, ValueError, "400"),
        ({"HEAD": 404, "GET": 404}, FileNotFoundError, "does not exist"),
        ({"HEAD": 503, "GET": 503}, ConnectionError, "503"),
    ],
)
def test_a_failure_is_reported_as_what_it_is(statuses, kind, message, name, web):
    vars(web).update(statuses=statuses, headers={"ETag": '"1"'})
    assert_fails(f"{web.url}/{name}?{SECRET}", kind, f"{name}.*{message}")


@pytest.mark.usefixtures("web")
def test_a_server_that_is_down_is_not_a_missing_file():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://{SECRET}@127.0.0.1:{silent.getsockname()[1]}/a.csv"
        assert_fails(url, ConnectionError, "could not be reached")


@pytest.mark.parametrize("headers", [{}, {"ETag": '"1"'}])
def test_bad_content_is_named_by_its_url_without_the_secrets(headers, web):
    vars(web).update(body=b"x,y\n1,2\n3,4\n5\n", headers=headers)
    for name in "a.csv", "a.parquet", "a.jsonl", "a.feather":
        assert_fails(f"{web.url}/{name}{SIGNED}", ValueError, rf"http://\.\.\.@.*/{name}\?\.\.\.")
    web.body = lambda path: parquet("text" if "b.p" in path else 1)
    assert_fails([f"{web.url}/a.parquet", f"{web.url}/b.parquet"], ValueError, "disagree")
    assert_fails(Path(f"{web.url}/a.csv"), FileNotFoundError, "does not exist")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://TOKEN@host/a.csv", "https://...@host/a.csv"),
        ("https://TOKEN:x-oauth-basic@host:8443/a", "https://...@host:8443/a"),
        ("ftp://me@home:pass@word@host/a", "ftp://...@host/a"),
        ("s3://key:sec/ret@bucket/a", "s3://...@bucket/a"),
        ("zip://a.csv::https://TOKEN@host/a.zip", "zip://a.csv::https://...@host/a.zip"),
        ("url='https://host/a?TOKEN', and so", "url='https://host/a?...', and so"),
        ("https://host/a#token=1 is", "https://host/a?... is"),
        ("https://host/a?name=my file&sig=TOKEN", "https://host/a?... file?..."),
        ("az://box/a?sv=1&sig=it's", "az://box/a?..."),
        *(
            (harmless, harmless)
            for harmless in (
                "s3://bucket/part-?.parquet",
                "https://host:8443/data@v1/a.csv",
                "abfss://box@account.dfs.core.windows.net/a",
                "C:/Users/me@home/a.csv",
                "file:///home/me@work/a.csv",
            )
        ),
    ],
)
def test_only_secrets_are_hidden(text, shown):
    assert without_secrets(text) == without_secrets(shown) == shown
