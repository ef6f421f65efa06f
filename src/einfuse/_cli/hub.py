"""Fetches models that are named as `hf:OWNER/REPO/path/in/repo.onnx`."""

from pathlib import Path, PurePosixPath

from einfuse._base.errors import InputError, UnsupportedError

PREFIX = "hf:"


def download(name: str) -> Path:
    """The file in the Hugging Face cache, with its external data beside it."""
    parts = name.removeprefix(PREFIX).split("/")
    if len(parts) < 3 or not all(parts) or ".." in parts:
        raise InputError(f"{name} does not have the form hf:OWNER/REPO/path/in/repo.onnx")
    repo, file = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    path = _fetch(repo, file)
    if path.suffix.lower() == ".onnx":
        from einfuse._frontends.onnx.external import external_locations

        for location in external_locations(path):
            _fetch(repo, file.parent / location)
    return path


def _fetch(repo: str, file: PurePosixPath) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError("models named hf:... need the extra `hub` of einfuse") from None
    try:
        return Path(hf_hub_download(repo, str(file)))
    except Exception as error:  # the hub's errors and those of its HTTP clients share no narrower base
        raise InputError(f"cannot download {file} from {repo}: {' '.join(str(error).split())}") from None
