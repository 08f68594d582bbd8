"""Files to and from the server, in chunks. A broken transfer goes on from where it stopped."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from grpc import StatusCode

from hone._connection import Connection, Patience
from hone._error import Error
from hone._progress import Progress
from hone._signed_urls import get_rest, put_parts
from hone.v1.blob_service_pb2 import (
    Blob,
    GetBlobRequest,
    ReadBlobRequest,
    ReadBlobResponse,
    WriteBlobRequest,
)
from hone.v1.job_pb2 import File

_CHUNK_BYTES = 1 << 20
# A transfer that is under way waits out a restart.
_PATIENCE_SECONDS = 300
_BUCKET_REST_SECONDS = 60


def describe(local: Path, path: str) -> File:
    digest = hashlib.sha256()
    with local.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
        return File(path=path, sha256=digest.hexdigest(), size_bytes=stream.tell())


def _tries_bucket(connection: Connection) -> bool:
    return time.monotonic() >= connection.bucket_rests_until


def _rest_bucket(connection: Connection) -> None:
    connection.bucket_rests_until = time.monotonic() + _BUCKET_REST_SECONDS


def _send_parts(connection: Connection, local: Path, file: File, progress: Progress) -> Blob:
    """Sends those parts that can go straight to the bucket; returns what the server then has."""
    before = -1
    while True:
        size = file.size_bytes if _tries_bucket(connection) else 0
        query = GetBlobRequest(name=f"blobs/{file.sha256}", size_bytes=size)
        blob = connection.call_once("BlobService/GetBlob", query, Blob)
        if not blob.parts:
            return blob
        if blob.received_bytes == before or not put_parts(local, blob.parts, progress):
            _rest_bucket(connection)
        before = blob.received_bytes


def upload(connection: Connection, local: Path, file: File, progress: Progress) -> None:
    """Sends what the server does not have yet."""
    name = f"blobs/{file.sha256}"
    changed = Error(f"{local} changed while it was being uploaded", StatusCode.DATA_LOSS)
    # gRPC draws the chunks on a thread of its own, and would only log an exception.
    unreadable: list[OSError] = []
    received = -1

    def chunks(offset: int) -> Iterator[WriteBlobRequest]:
        try:
            with local.open("rb") as stream:
                stream.seek(offset)
                while True:
                    data = stream.read(min(_CHUNK_BYTES, file.size_bytes - offset))
                    yield WriteBlobRequest(
                        name=name, size_bytes=file.size_bytes, offset=offset, data=data
                    )
                    progress(offset := offset + len(data))
                    if not data or offset == file.size_bytes:
                        return
        except OSError as error:
            unreadable.append(error)

    def send_rest(patience: Patience) -> None:
        nonlocal received
        blob = _send_parts(connection, local, file, progress)
        if blob.complete:
            return
        if blob.received_bytes > received:
            patience.renew()
        received = min(blob.received_bytes, file.size_bytes)
        try:
            blob = connection.send("BlobService/WriteBlob", chunks(received), Blob)
        except Error as error:
            raise changed if error.code == StatusCode.DATA_LOSS else error from None
        if not blob.complete:
            raise unreadable[0] if unreadable else changed

    _persist(connection, send_rest)


def download(connection: Connection, file: File, local: Path, progress: Progress) -> None:
    """Gives `local` the file's content, which it has either whole and verified or not at all."""
    if not re.fullmatch("[0-9a-f]{64}", file.sha256):
        raise Error(f"{file.sha256!r} is not a SHA-256", StatusCode.DATA_LOSS)
    if local.is_file() and describe(local, file.path) == file:
        return
    local.parent.mkdir(parents=True, exist_ok=True)
    partial = local.with_name(f".{file.sha256}.partial")

    # Only the server can tell that its copy is damaged, and set it aside.
    takes_url = True

    def fetch_rest(patience: Patience) -> None:
        with partial.open("ab") as stream:
            while (offset := stream.tell()) < file.size_bytes:
                request = ReadBlobRequest(
                    name=f"blobs/{file.sha256}",
                    offset=offset,
                    takes_url=takes_url and _tries_bucket(connection),
                )
                url = ""
                chunks = connection.receive("BlobService/ReadBlob", request, ReadBlobResponse)
                with closing(chunks):
                    for chunk in chunks:
                        url = chunk.url
                        stream.write(chunk.data)
                        if stream.tell() > file.size_bytes:
                            return
                        patience.renew()
                        progress(stream.tell())
                if not url or get_rest(url, stream, file.size_bytes, progress):
                    return
                if stream.tell() == offset:
                    _rest_bucket(connection)

    def fetch_and_verify(patience: Patience) -> None:
        nonlocal takes_url
        try:
            fetch_rest(patience)
            if describe(partial, file.path) != file:
                raise Error("it does not have its recorded hash", StatusCode.DATA_LOSS)
        except Error as error:
            if error.code != StatusCode.DATA_LOSS:
                raise
            partial.unlink()
            takes_url = False
            raise Error(f"{file.path}: {error}", error.code) from None

    _persist(connection, fetch_and_verify)
    with partial.open("ab") as stream:
        os.fsync(stream.fileno())
    partial.replace(local)


def _persist(connection: Connection, attempt: Callable[[Patience], None]) -> None:
    """Repeats a transfer while the server is away, and once after a failed check.

    The part from an earlier transfer may be what a power cut left of it. A failed check discards
    it, so only a second failure is about the file itself.
    """
    patience = connection.new_patience(max(_PATIENCE_SECONDS, connection.patience))
    is_fresh = False
    while True:
        try:
            return attempt(patience)
        except Error as error:
            if error.code == StatusCode.DATA_LOSS and not is_fresh:
                is_fresh = True
            else:
                patience.bear(error)
