"""The gRPC API, through a client that knows only what reflection tells it."""

import hashlib
import uuid

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

# By the RPC's name. Every server has the same, so only the first is asked.
METHODS = {}


def open_channel(address, credentials=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if not credentials:
        return grpc.insecure_channel(address, options)
    tls = grpc.ssl_channel_credentials((credentials / "ca.crt").read_bytes())
    return grpc.secure_channel(address, tls, options)


def code_of(action):
    """The name of the code that a call ends with."""
    try:
        action()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def describe(path, content):
    return {"path": path, "sha256": hashlib.sha256(content).hexdigest(), "size_bytes": len(content)}


class Api:
    """Calls a cluster's server, with the token of `user` if it has tokens."""

    def __init__(self, cluster, user="admin", address=None):
        folder = cluster.credentials(user)
        self.channel = open_channel(address or cluster.address, folder)
        self.token = folder and (folder / "token").read_text().strip()
        if not METHODS:
            database = ProtoReflectionDescriptorDatabase(self.channel)
            pool = descriptor_pool.DescriptorPool(database)
            ours = [name for name in database.get_services() if name.startswith("hone.")]
            services = [pool.FindServiceByName(name) for name in ours]
            METHODS.update({each.name: each for service in services for each in service.methods})

    def __call__(self, rpc, chunks=None, **fields):
        method = METHODS[rpc]
        request, response = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        kinds = (method.client_streaming, method.server_streaming)
        stub = getattr(self.channel, "_".join("stream" if flag else "unary" for flag in kinds))(
            f"/{method.containing_service.full_name}/{rpc}",
            request.SerializeToString,
            response.FromString,
        )
        if method.client_streaming:
            sent = (request(**fields, **chunk) for chunk in chunks or [{}])
        else:
            sent = request(**fields)
        return stub(
            sent, metadata=[("authorization", f"Bearer {self.token}")] if self.token else []
        )

    def upload(self, path, content, lease_id=""):
        file = describe(path, content)
        name = f"blobs/{file['sha256']}"
        self("WriteBlob", name=name, size_bytes=len(content), data=content, lease_id=lease_id)
        return file

    def read(self, sha256, lease_id=""):
        chunks = self("ReadBlob", name=f"blobs/{sha256}", lease_id=lease_id)
        return b"".join(chunk.data for chunk in chunks)

    def submit(self, rows=b"{}", request_id="", **spec):
        job = {
            "spec": {"model_name_or_path": "owner/model", "train_file": "rows", **spec},
            "inputs": [self.upload("train_file/rows", rows)],
        }
        return self("SubmitJob", job=job, request_id=request_id)

    def log(self, name):
        return [e for news in self("WatchJob", name=name, stop_at_end=True) for e in news.events]

    # The rest play a worker.

    def claim(self, device=None, request_id=None):
        offered = {"id": device or "cpu", "memory_bytes": 2**30}
        return self(
            "ClaimJob",
            worker={"name": "workers/scripted", "devices": [offered]},
            device=offered if device else None,
            request_id=request_id or uuid.uuid4().hex,
        )

    def finish(self, lease, content=b"made"):
        files = [self.upload("made", content, lease.id)]
        self("FinishLease", lease=lease, files=files, summary={"total_steps": 100})

    def start_attempt(self):
        """Prepares the next job, and takes it."""
        self.finish(self.claim().lease, b"tokens")
        return self.claim("cpu").lease
