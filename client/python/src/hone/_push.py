"""Puts a result on the Hub, by huggingface_hub and with its user's token."""

import importlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpc import StatusCode

from hone._error import Error, file_errors
from hone._model_folder import (
    base_of,
    has_adapter,
    has_model,
    is_description,
    is_part_of_a_result,
    is_weights,
)
from hone._progress import warn
from hone._sources import HUB_ID
from hone._tables import TABLES

_CACHED = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/?")


def holds_weights(path: str) -> bool:
    return is_weights(path) or bool(re.fullmatch(r"[^/]+\.gguf", path))


def is_published(path: str) -> bool:
    return (
        holds_weights(path)
        or is_description(path)
        or bool(re.fullmatch(TABLES["published_beside"], path))
    )


@contextmanager
def _hub_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except ImportError:
        raise Error(
            "a push needs huggingface_hub: install it with pip", StatusCode.FAILED_PRECONDITION
        ) from None
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        code = (
            StatusCode.PERMISSION_DENIED if status in (401, 403) else StatusCode.FAILED_PRECONDITION
        )
        raise Error(f"the push failed: {error}", code) from error


class Destination:
    """A branch of a repository. Both are made if they are missing, which also proves the token."""

    @_hub_errors()
    def __init__(self, name: str, private: bool, revision: str, token: str | None) -> None:
        self._hub = importlib.import_module("huggingface_hub")
        if not (token or self._hub.get_token()):
            message = "a push needs a token that may write: set HF_TOKEN, or run `hf auth login`"
            raise Error(message, StatusCode.UNAUTHENTICATED)
        self._api = api = self._hub.HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=token)
        self._id: str = api.create_repo(name, private=private, exist_ok=True).repo_id
        self._revision = revision
        is_private = api.model_info(self._id).private
        if private and not is_private:
            message = (
                f"{self._id} is public; set hub_private_repo to False to publish the model there"
            )
            raise Error(message, StatusCode.FAILED_PRECONDITION)
        if is_private and not private:
            warn(f"{self._id} stays private, as hub_private_repo counts only for a new repository")
        if revision != "main":
            api.create_branch(self._id, branch=revision, exist_ok=True)

    @_hub_errors()
    def receive(self, folder: Path) -> str:
        """Returns the model's URL."""
        files: dict[str, Path | bytes] = {name: folder / name for name in _published_in(folder)}
        if has_adapter(folder):
            files["adapter_config.json"] = json.dumps(
                self._with_public_base(folder), indent=2
            ).encode()
        operations = [
            self._hub.CommitOperationAdd(path, content) for path, content in files.items()
        ]
        if has_adapter(folder) or has_model(folder):
            present = self._api.model_info(self._id, revision=self._revision).siblings or []
            others = {file.rfilename for file in present} - set(files)
            operations += map(self._hub.CommitOperationDelete, filter(is_part_of_a_result, others))
        self._api.create_commit(
            self._id, operations, commit_message="Upload with Hone", revision=self._revision
        )
        branch = "" if self._revision == "main" else f"/tree/{self._revision}"
        return f"{self._api.endpoint}/{self._id}{branch}"

    def _with_public_base(self, folder: Path) -> dict[str, Any]:
        """A path on this machine, or a `job:ID`, means nothing elsewhere."""
        base, revision = base_of(folder)
        if has_model(folder):
            base, revision = self._id, None
        elif cached := _CACHED.fullmatch(base):
            base, revision = f"{cached[1]}/{cached[2]}", cached[3]
        elif not HUB_ID.fullmatch(base):
            warn(
                f"the adapter's base, {base}, is not on the Hub, so its users must bring their own"
            )
            base, revision = f"./{Path(base).name}", None
        config: dict[str, Any] = json.loads((folder / "adapter_config.json").read_bytes())
        return config | {"base_model_name_or_path": base, "revision": revision}


def _published_in(folder: Path) -> list[str]:
    paths = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(filter(is_published, paths))


@file_errors()
def push(
    folder: str | os.PathLike[str],
    hub_model_id: str,
    *,
    hub_private_repo: bool = True,
    hub_revision: str = "main",
    hub_token: str | None = None,
) -> str:
    """Uploads a folder's model, card and metrics, and returns the model's URL.

    What an earlier call has sent is not sent again.
    """
    root = Path(os.path.expanduser(folder))
    if not any(map(holds_weights, _published_in(root))):
        raise Error(f"{folder} is no folder with a model, an adapter or a GGUF file")
    return Destination(hub_model_id, hub_private_repo, hub_revision, hub_token).receive(root)
