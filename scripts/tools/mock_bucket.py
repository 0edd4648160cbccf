"""Serve a directory on loopback as a read-only S3 bucket, and count sequential round trips.

    mock_bucket.py DIRECTORY [--latency SECONDS | --lockstep PID]

It prints its URL. `GET /statistics` returns and resets its counters.

With `--lockstep`, responses are held until every thread of process PID is blocked, and are then
sent together. So a round has exactly the requests that depend on no response of that round, however
slowly the client runs. This needs Linux's /proc.
"""

import argparse
import asyncio
import json
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

type Response = tuple[int, dict[str, str], bytes]

_POLL_SECONDS = 0.004
_IDLE_POLL_COUNT = 3  # more than Python's 5 ms switch interval, for which a thread awaits the GIL


class MockBucket:
    def __init__(self, directory: Path, latency_seconds: float, client_pid: int | None) -> None:
        self._directory = directory
        self._latency_seconds, self._client_pid = latency_seconds, client_pid
        self._round: asyncio.Task[None] | None = None
        self._event_count = self._held_count = 0
        self._reset_statistics()

    async def serve_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                self._event_count += 1
                request = (await reader.readuntil(b"\r\n\r\n")).decode()
                method, target, _ = request.split(" ", 2)
                if target == "/statistics":
                    status, headers, body = 200, {}, json.dumps(self._reset_statistics()).encode()
                else:
                    await self._hold_request()
                    status, headers, body = self._create_response(target, request)
                headers.setdefault("Content-Length", str(len(body)))
                content = b"" if method == "HEAD" else body
                self._statistics["bytes"] += len(content) * (target != "/statistics")
                lines = [f"HTTP/1.1 {status} -", *map(": ".join, headers.items()), "", ""]
                writer.write("\r\n".join(lines).encode() + content)
                await writer.drain()
        writer.close()

    def _reset_statistics(self) -> dict[str, int]:
        previous = getattr(self, "_statistics", {})
        self._statistics = dict.fromkeys(["requests", "bytes", "rounds", "max_concurrency"], 0)
        return previous

    async def _hold_request(self) -> None:
        self._event_count += 1
        self._held_count += 1
        self._statistics["requests"] += 1
        self._statistics["max_concurrency"] = max(
            self._statistics["max_concurrency"], self._held_count
        )
        if self._client_pid:
            self._round = self._round or asyncio.create_task(self._end_round())
            await self._round
        else:
            await asyncio.sleep(self._latency_seconds)
        self._held_count -= 1

    async def _end_round(self) -> None:
        """Return when the client has been blocked, and silent, for several consecutive polls."""
        idle_count, previous_event_count = 0, -1
        while idle_count < _IDLE_POLL_COUNT:
            await asyncio.sleep(_POLL_SECONDS)
            is_idle = self._event_count == previous_event_count and self._is_client_blocked()
            idle_count, previous_event_count = is_idle * (idle_count + 1), self._event_count
        self._statistics["rounds"] += 1
        self._round = None

    def _is_client_blocked(self) -> bool:
        try:
            threads = Path(f"/proc/{self._client_pid}/task").iterdir()
            return all(
                (path / "stat").read_text().rpartition(") ")[2][0] == "S" for path in threads
            )
        except OSError:  # a thread has just exited
            return False

    def _create_response(self, target: str, request: str) -> Response:
        url = urlsplit(target)
        if "list-type" in (query := parse_qs(url.query)):
            return 200, {}, self._list_objects(query.get("prefix", [""])[0])
        path = self._directory / unquote(url.path).removeprefix("/").partition("/")[2]
        if not path.is_file():
            return 404, {}, b""
        headers = {"ETag": '"1"', "Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}
        size = path.stat().st_size
        if request.startswith("HEAD"):
            return 200, headers | {"Content-Length": str(size)}, b""
        if not (match := re.search(r"(?im)^range: bytes=(\d*)-(\d*)", request)) or not size:
            return 200, headers, path.read_bytes()
        start = int(match[1]) if match[1] else max(size - int(match[2]), 0)
        if start >= size:
            return 416, {}, b""
        end = min(int(match[2]) + 1, size) if match[1] and match[2] else size
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(end - start)
        return 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"}, content

    def _list_objects(self, prefix: str) -> bytes:
        entries = (
            f"<Contents><Key>{escape(str(path.relative_to(self._directory)))}</Key>"
            f"<Size>{path.stat().st_size}</Size>"
            "<LastModified>2027-01-01T00:00:00Z</LastModified></Contents>"
            for path in sorted((self._directory / prefix).rglob("*"))
            if path.is_file()
        )
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--latency", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--lockstep", type=int, metavar="PID")
    arguments = parser.parse_args()
    bucket = MockBucket(arguments.directory, arguments.latency, arguments.lockstep)
    server = await asyncio.start_server(bucket.serve_connection, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
