"""A link to the server, over which every call is repeated while the server is away."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from grpc import StatusCode

from hone._credentials import Credentials
from hone._error import Error
from hone._progress import warn

Response = TypeVar("Response", bound=Message)

_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # An error's text travels as metadata, and a list of problems can be long.
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.max_receive_message_length", -1),
    # A proxy that is set for the Hub is not the way to the server.
    ("grpc.enable_http_proxy", 0),
]
# CANCELLED is how a call ends when the server stops under it.
_AWAY = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)
_CALL_SECONDS = 30


class Patience:
    """Decides whether to try again, after a try has failed."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.renew()

    def renew(self) -> None:
        """Says that a try got somewhere."""
        self._away_since: float | None = None
        self._warned = False

    def bear(self, error: Error) -> None:
        """Pauses if the server is away and may yet return, and otherwise raises the error."""
        if error.code != StatusCode.UNAVAILABLE:
            raise error
        if self._away_since is None:
            self._away_since = time.monotonic()
        away = time.monotonic() - self._away_since
        if away >= self._seconds:
            raise error
        if away > 5 and not self._warned:
            warn(f"still trying: {error}")
            self._warned = True
        time.sleep(0.1)


class Connection:
    """Safe to share between threads. A method is named as in `JobService/GetJob`.

    Only `call` repeats by itself. The others make one try, and raise UNAVAILABLE for any sign that
    the server is away.
    """

    def __init__(self, address: str, credentials: Credentials, patience: float) -> None:
        if address.startswith(("http://", "https://")):
            raise Error(f"a server's address is HOST:PORT, not the URL {address}")
        self.address = address
        self.patience = patience
        self._closed = False
        self._uses_tls = credentials.need_tls(address)
        token = credentials.token
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        if self._uses_tls:
            tls = grpc.ssl_channel_credentials(
                credentials.authority, credentials.key, credentials.certificate
            )
            self._channel = grpc.secure_channel(address, tls, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, _OPTIONS)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def call(self, method: str, request: Message, response: type[Response]) -> Response:
        patience = Patience(self.patience)
        while True:
            try:
                return self.call_once(method, request, response)
            except Error as error:
                patience.bear(error)

    def pages(self, method: str, request: Any, response: type[Response]) -> Iterator[Response]:
        """Those of a listing, each fetched when it is asked for."""
        while True:
            page: Any = self.call(method, request, response)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def call_once(self, method: str, request: Message, response: type[Response]) -> Response:
        with self._translated():
            stub = self._channel.unary_unary(*_signature(method, response))
            reply: Response = stub(request, timeout=_CALL_SECONDS, metadata=self._metadata)
            return reply

    def send(self, method: str, requests: Iterator[Message], response: type[Response]) -> Response:
        with self._translated():
            stub = self._channel.stream_unary(*_signature(method, response))
            reply: Response = stub(requests, metadata=self._metadata)
            return reply

    def receive(
        self, method: str, request: Message, response: type[Response], seconds: float = math.inf
    ) -> Generator[Response, None, None]:
        with self._translated():
            stub = self._channel.unary_stream(*_signature(method, response))
            # gRPC takes a deadline that is too far off for one that has passed.
            timeout = seconds if seconds < 1e8 else None
            stream = stub(request, timeout=timeout, metadata=self._metadata)
            try:
                yield from stream
            finally:
                stream.cancel()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, ValueError) as error:
            if self._closed:
                raise Error("the client is closed", StatusCode.CANCELLED) from None
            if not isinstance(error, grpc.RpcError):
                raise
            code, detail = error.code(), error.details() or ""
            if code in _AWAY:
                raise Error(self._explain_silence(detail), StatusCode.UNAVAILABLE) from None
            raise Error(detail, code) from None

    def _explain_silence(self, detail: str) -> str:
        """To gRPC, a handshake that fails is a server that is not there."""
        start = f"no server answers at {self.address}"
        if "Connection refused" in detail or "No such file" in detail:
            return f"{start}; start hone-server, or name one with `server` or HONE_SERVER"
        if self._uses_tls:
            return (
                f"{start} over TLS; its certificate must name that host and be signed by ca.crt, "
                f"and it may want one of ours ({detail})"
            )
        return f"{start} without TLS; if it uses TLS, set HONE_CREDENTIALS ({detail})"


def _signature(method: str, response: type[Message]) -> tuple[str, Any, Any]:
    return f"/hone.v1.{method}", lambda request: request.SerializeToString(), response.FromString
