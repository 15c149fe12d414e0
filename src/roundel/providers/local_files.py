"""Finds the embedded model's files, and downloads them if need be. Everything here blocks."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from roundel.errors import ProviderError, UsageError

_FILES = ["config.json", "generation_config.json", "tokenizer*", "chat_template.*", "model*.safetensors*"]
_SHARD = re.compile(r"-of-(\d+)\.safetensors$")


def find_model(model: str) -> Path:
    """The model's folder, given its path or its name on the hub. A download shows its progress."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.is_absolute() or model.startswith("."):
            raise UsageError(f"There is no folder {model}.")
        folder = _download(model)
    if not _is_whole(folder):
        raise UsageError(
            f"{model} is not a model that Local can run: it needs config.json, tokenizer.json and all its safetensors."
        )
    return folder


def _download(name: str) -> Path:
    with suppress(OSError, ValueError):  # a model that is already here needs no network
        cached = Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
        if _is_whole(cached):
            return cached
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the hub's errors and its HTTP library's share no base
        reason = str(error).strip().partition("\n")[0]
        raise ProviderError(
            f"{name} is not a folder, and could not be downloaded from Hugging Face: {reason}"
        ) from error


def _is_whole(folder: Path) -> bool:
    """Whether every file is there. A download that was cut short can leave only some of a large model's shards."""
    weights = [file.name for file in folder.glob("*.safetensors")]
    if not (weights and (folder / "config.json").exists() and (folder / "tokenizer.json").exists()):
        return False
    # A shard's name says how many there are, as in model-00001-of-00004.safetensors.
    found_by_total = Counter(int(total) for name in weights for total in _SHARD.findall(name))
    return all(found >= total for total, found in found_by_total.items())
