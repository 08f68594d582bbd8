"""What a client shows to a server, and what it trusts."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from hone._error import Error, file_errors


@dataclass(frozen=True)
class Credentials:
    authority: bytes | None
    certificate: bytes | None
    key: bytes | None = field(repr=False)
    token: str = field(repr=False)

    def need_tls(self, address: str) -> bool:
        """A certificate asks for TLS, and a token never leaves this machine in the clear."""
        is_local = re.fullmatch(
            r"unix:.*|(localhost|127(\.(25[0-5]|(2[0-4]|1\d|[1-9])?\d)){3}|\[::1\]):\d+",
            address,
            re.ASCII,
        )
        return bool(self.authority or self.certificate or (self.token and not is_local))


@file_errors()
def read_credentials(folder: str | os.PathLike[str] | None, token: str | None) -> Credentials:
    """Reads those of ca.crt, tls.crt, tls.key and token that the folder has. `token` wins."""
    root = Path(os.path.expanduser(folder)) if folder else None
    if root and not root.is_dir():
        raise Error(f"credentials: {folder} is not a folder")

    def read(name: str) -> bytes | None:
        return ((root / name).read_bytes() or None) if root and (root / name).exists() else None

    certificate, key = read("tls.crt"), read("tls.key")
    if bool(certificate) != bool(key):
        raise Error(f"credentials: {folder} has only one of tls.crt and tls.key")
    secret = (token or (read("token") or b"").decode(errors="replace")).strip()
    if not re.fullmatch("[!-~]*", secret):
        raise Error("the token holds a space or an odd character")
    return Credentials(read("ca.crt"), certificate, key, secret)
