"""Real models, as folders on this machine."""

from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info

TOKENIZER_FILES = ("*.json", "*.jinja", "merges.txt")


def folder_of(model: str, *patterns: str) -> Path:
    """`model` itself if it is a folder, and else the Hub's files that match.

    It asks file by file, because `snapshot_download` fails on a mirror that has only `main`.
    """
    if Path(model).is_dir():
        return Path(model).resolve()
    listed = [file.rfilename for file in model_info(model).siblings or ()]
    wanted = [
        name for name in listed if "/" not in name and any(fnmatch(name, each) for each in patterns)
    ]
    (folder,) = {Path(hf_hub_download(model, name)).parent for name in wanted}
    return folder
