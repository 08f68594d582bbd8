"""Transfers straight to and from a server's bucket.

Each returns False if the bucket cannot be reached or turns it down, and the caller then goes on
through the server.
"""

import http.client
import urllib.request
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from hone._progress import Progress
from hone.v1.blob_service_pb2 import Blob

_AT_ONCE = 4
_STALL_SECONDS = 15
_OUT_OF_REACH = (OSError, http.client.HTTPException)


def _open(url: str, headers: dict[str, str], body: bytes | None = None) -> http.client.HTTPResponse:
    if not url.startswith(("http://", "https://")):
        raise OSError("it is no URL of HTTP's")
    request = urllib.request.Request(url, body, headers, method="GET" if body is None else "PUT")
    opener = urllib.request.build_opener()
    response: http.client.HTTPResponse = opener.open(request, timeout=_STALL_SECONDS)
    return response


def put_parts(local: Path, parts: Iterable[Blob.Part], progress: Progress) -> bool:
    def put(part: Blob.Part) -> int:
        with local.open("rb") as stream:
            stream.seek(part.offset)
            body = stream.read(part.size_bytes)
        _open(part.url, {"Content-Type": "application/octet-stream"}, body).close()
        return part.offset + part.size_bytes

    try:
        with ThreadPoolExecutor(_AT_ONCE) as senders:
            for end in senders.map(put, parts):
                progress(end)
    except _OUT_OF_REACH:
        return False
    return True


def get_rest(url: str, partial: BinaryIO, size: int, progress: Progress) -> bool:
    """Appends what `partial` lacks of `size` bytes."""
    try:
        with _open(url, {"Range": f"bytes={partial.tell()}-{size - 1}"}) as response:
            while response.status == http.client.PARTIAL_CONTENT and partial.tell() < size:
                if not partial.write(response.read(min(1 << 20, size - partial.tell()))):
                    break
                progress(partial.tell())
    except _OUT_OF_REACH:
        return False
    return partial.tell() == size
