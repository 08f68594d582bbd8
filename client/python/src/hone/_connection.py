"""A link to whichever server answers, over which every call is repeated while all are away."""

import math
import random
import time
import weakref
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
# The trailing metadata by which a server marks an error as its own, and not one of the network.
_ANSWERED = "hone-answered"


class Patience:
    """Decides whether to try again, after a try has failed."""

    def __init__(self, seconds: float, servers: int = 1) -> None:
        self._seconds = seconds
        self._servers = servers
        self.renew()

    def renew(self) -> None:
        """Says that a try got somewhere."""
        self._away_since: float | None = None
        self._warned = False
        self._failures = 0

    def bear(self, error: Error) -> None:
        """Pauses if the server is away and may yet return, and otherwise raises the error."""
        if error.code != StatusCode.UNAVAILABLE:
            raise error
        if self._away_since is None:
            self._away_since = time.monotonic()
        self._failures += 1
        if self._failures % self._servers:
            return
        away = time.monotonic() - self._away_since
        if away >= self._seconds:
            raise error
        if away > 5 and not self._warned:
            warn(f"still trying: {error}")
            self._warned = True
        time.sleep(0.1)


class _Server:
    def __init__(self, address: str, credentials: Credentials) -> None:
        if address.startswith(("http://", "https://")):
            raise Error(f"a server's address is HOST:PORT, not the URL {address}")
        self.address = address
        self.credentials = credentials
        self.opened = time.monotonic()
        self.uses_tls = credentials.need_tls(address)
        if self.uses_tls:
            tls = grpc.ssl_channel_credentials(
                credentials.authority, credentials.key, credentials.certificate
            )
            self.channel = grpc.secure_channel(address, tls, _OPTIONS)
        else:
            self.channel = grpc.insecure_channel(address, _OPTIONS)

    def is_connected_within(self, seconds: float) -> bool:
        ready = grpc.channel_ready_future(self.channel)
        try:
            ready.result(seconds)
        except grpc.FutureTimeoutError:
            ready.cancel()
            return False
        return True


class Connection:
    """Safe to share between threads. A method is named as in `JobService/GetJob`.

    Only `call` repeats by itself. The others make one try, and raise UNAVAILABLE for any sign that
    the server is away.
    """

    def __init__(self, address: str, credentials: Credentials, patience: float) -> None:
        # The path of a socket may hold a comma.
        parts = [address] if address.startswith("unix:") else address.split(",")
        self._servers = [_Server(part.strip(), credentials) for part in parts if part.strip()]
        if not self._servers:
            raise Error(f"a server's address is HOST:PORT, not {address!r}")
        # Callers that have the same list spread over it.
        random.shuffle(self._servers)
        self._current: _Server | None = None
        # One that has been replaced lives on until its calls have ended.
        self._in_use = weakref.WeakSet(self._servers)
        self.address = address
        self.patience = patience
        self._closed = False
        token = credentials.token
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        # Behind a firewall, each try of the server's bucket would cost a timeout.
        self.bucket_rests_until = -math.inf

    def close(self) -> None:
        self._closed = True
        for server in list(self._in_use):
            server.channel.close()

    def new_patience(self, seconds: float) -> Patience:
        """It tries each server at least once."""
        return Patience(seconds, len(self._servers))

    def call(self, method: str, request: Message, response: type[Response]) -> Response:
        patience = self.new_patience(self.patience)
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
        with self._channel() as channel:
            stub = channel.unary_unary(*_signature(method, response))
            reply: Response = stub(request, timeout=_CALL_SECONDS, metadata=self._metadata)
            return reply

    def send(self, method: str, requests: Iterator[Message], response: type[Response]) -> Response:
        with self._channel() as channel:
            stub = channel.stream_unary(*_signature(method, response))
            reply: Response = stub(requests, metadata=self._metadata)
            return reply

    def receive(
        self, method: str, request: Message, response: type[Response], seconds: float = math.inf
    ) -> Generator[Response, None, None]:
        with self._channel() as channel:
            stub = channel.unary_stream(*_signature(method, response))
            # gRPC takes a deadline that is too far off for one that has passed.
            timeout = seconds if seconds < 1e8 else None
            stream = stub(request, timeout=timeout, metadata=self._metadata)
            try:
                yield from stream
            finally:
                stream.cancel()

    def _choose_server(self) -> _Server:
        """A host that is switched off refuses nothing, and a call would wait out its connect."""
        servers = self._servers
        if len(servers) == 1:
            return servers[0]
        connected = (
            each for wait in (0.1, 1) for each in servers if each.is_connected_within(wait)
        )
        self._current = server = self._current or next(connected, servers[0])
        return server

    def _pass_over(self, failed: _Server, is_connected: bool) -> None:
        """Its address may be a load balancer's, where a new connection reaches another server."""
        others = [server for server in self._servers if server is not failed]
        if len(others) == len(self._servers):
            return
        if is_connected and time.monotonic() - failed.opened > 1:
            failed = _Server(failed.address, failed.credentials)
            self._in_use.add(failed)
        self._servers, self._current = [*others, failed], None

    @contextmanager
    def _channel(self) -> Iterator[grpc.Channel]:
        server = self._servers[0]
        try:
            server = self._choose_server()
            yield server.channel
        except (grpc.RpcError, ValueError) as error:
            if self._closed:
                raise Error("the client is closed", StatusCode.CANCELLED) from None
            if not isinstance(error, grpc.RpcError):
                raise
            code, detail = error.code(), error.details() or ""
            if code not in _AWAY:
                raise Error(detail, code) from None
            trailer: Any = error.trailing_metadata() or ()
            has_answered = _ANSWERED in dict(trailer)
            self._pass_over(server, has_answered or code == StatusCode.DEADLINE_EXCEEDED)
            if not has_answered:
                detail = self._explain_silence(server, detail)
            raise Error(detail, StatusCode.UNAVAILABLE) from None

    def _explain_silence(self, server: _Server, detail: str) -> str:
        """To gRPC, a handshake that fails is a server that is not there."""
        start = f"no server answers at {self.address}"
        if "Connection refused" in detail or "No such file" in detail:
            return f"{start}; start hone-server, or name one with `server` or HONE_SERVER"
        if server.uses_tls:
            return (
                f"{start} over TLS; its certificate must name that host and be signed by ca.crt, "
                f"and it may want one of ours ({detail})"
            )
        return f"{start} without TLS; if it uses TLS, set HONE_CREDENTIALS ({detail})"


def _signature(method: str, response: type[Message]) -> tuple[str, Any, Any]:
    return f"/hone.v1.{method}", lambda request: request.SerializeToString(), response.FromString
