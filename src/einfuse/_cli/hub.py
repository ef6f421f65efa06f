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
        for location in _external_data(path):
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


def _external_data(path: Path) -> list[PurePosixPath]:
    """Locations outside the model's folder are left for the importer to refuse."""
    from einfuse._frontends.onnx.files import read_model

    entries = (entry for tensor in read_model(path).graph.initializer for entry in tensor.external_data)
    locations = {PurePosixPath(entry.value) for entry in entries if entry.key == "location"}
    return sorted(x for x in locations if not x.is_absolute() and ".." not in x.parts and str(x) != path.name)
