"""Rewrites the reference of RPCs at the end of docs/api.md.

What each does comes from its comment in proto/hone/v1, and who may call it from the server's rules.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    FileDescriptorProto,
    FileDescriptorSet,
    ServiceDescriptorProto,
)

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "api.md"
MARK = "<!-- scripts/api_reference.py writes the rest of this page. -->\n"
SERVICES = ["job_service", "blob_service", "access_service", "worker_service"]


def read_protos() -> list[FileDescriptorProto]:
    known = {path.stem for path in ROOT.glob("proto/hone/v1/*_service.proto")}
    names = [f"hone/v1/{name}.proto" for name in SERVICES + sorted(known - set(SERVICES))]
    with tempfile.NamedTemporaryFile() as image:
        command = ["protoc", "-Iproto", "--include_source_info", "-o", image.name, *names]
        subprocess.run(command, cwd=ROOT, check=True)
        return list(FileDescriptorSet.FromString(image.read()).file)


def read_roles() -> dict[str, list[str]]:
    """By the RPC's name. A rule there lists its roles, or names a set of them."""
    source = (ROOT / "server" / "service" / "authorizer.cpp").read_text()
    sets = dict(re.findall(r"const std::set (\w+) = \{(.*?)\};", source, re.DOTALL))
    rules = re.findall(r'\{"(\w+)",\s*\{(\w+|\{.*?\})', source, re.DOTALL)
    return {
        rpc: [role.lower() for role in re.findall(r"Token::(\w+)", sets.get(roles, roles))]
        for rpc, roles in rules
    }


def describe(file: FileDescriptorProto, roles: dict[str, list[str]]) -> str:
    comments = {tuple(at.path): at.leading_comments for at in file.source_code_info.location}
    lines = []
    for index, service in enumerate(file.service):
        path = (FileDescriptorProto.SERVICE_FIELD_NUMBER, index)
        about = [line.strip() for line in comments[path].splitlines()]
        lines += ["", f"### {service.name}", "", *about, ""]
        lines += ["| RPC | Returns | Roles | Does |", "|---|---|---|---|"]
        for number, method in enumerate(service.method):
            does = " ".join(
                comments[*path, ServiceDescriptorProto.METHOD_FIELD_NUMBER, number].split()
            )
            cells = [
                f"`{method.name}`" + (" (takes a stream)" if method.client_streaming else ""),
                ("a stream of " if method.server_streaming else "")
                + f"`{method.output_type.rsplit('.', 1)[1]}`",
                ", ".join(roles[method.name]),
                does.replace("|", r"\|"),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def current_page() -> str:
    prose, mark, _ = PAGE.read_text().partition(MARK)
    if not mark:
        raise SystemExit(f"{PAGE} lacks the line {MARK}")
    roles = read_roles()
    return prose + mark + "".join(describe(file, roles) for file in read_protos())


if __name__ == "__main__":
    PAGE.write_text(current_page())
