"""Fetches models that are named as `hf:OWNER/REPO/path/in/repo.onnx`."""

import contextlib
from pathlib import Path, PurePosixPath
from typing import Any

from einfuse._base.errors import InputError, UnsupportedError

PREFIX = "hf:"


def parts_of(name: str, least: int = 2) -> tuple[str, PurePosixPath]:
    """The repository, and the path in it."""
    parts = name.removeprefix(PREFIX).split("/")
    if len(parts) < least or not all(parts) or ".." in parts:
        raise InputError(f"{name} does not have the form hf:OWNER/REPO{'/path/in/repo.onnx' * (least > 2)}")
    return "/".join(parts[:2]), PurePosixPath(*parts[2:])


def download(name: str) -> Path:
    """The file in the Hugging Face cache, with its external data beside it."""
    repo, file = parts_of(name, 3)
    path = fetch(repo, file)
    if path.suffix.lower() == ".onnx":
        from einfuse._frontends.onnx.external import external_locations

        for location in external_locations(path):
            fetch(repo, file.parent / location)
    return path


def fetch(repo: str, file: PurePosixPath) -> Path:
    client = _client()
    try:
        return Path(client.hf_hub_download(repo, str(file)))
    except Exception as error:  # the hub's errors and those of its HTTP clients share no narrower base
        raise InputError(f"cannot download {file} from {repo}: {' '.join(str(error).split())}") from None


def listing(repo: str) -> list[str]:
    """The repository's files; or, if the Hub cannot be asked, those that have been downloaded."""
    client = _client()
    try:
        return list(client.list_repo_files(repo))
    except Exception as error:
        with contextlib.suppress(Exception):
            folder = Path(client.snapshot_download(repo, local_files_only=True, allow_patterns=[]))
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        raise InputError(f"cannot list the files of {repo}: {' '.join(str(error).split())}") from None


def _client() -> Any:
    try:
        import huggingface_hub
    except ImportError:
        raise UnsupportedError("models named hf:... need the extra `hub` of einfuse") from None
    return huggingface_hub
