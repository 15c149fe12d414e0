"""A real model server: llama.cpp with SmolLM2-135M. Mark its tests `xdist_group("llama")`, so that one starts."""

import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from filelock import FileLock

from tests.support.programs import CACHE, free_port, listening, program

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def llama_url():
    """The base URL, ending in /v1, of a server whose model is named "smollm2"."""
    from huggingface_hub import snapshot_download

    server, weights = program("llama-server", CACHE / "llama/bin"), CACHE / "smollm2-135m.gguf"
    with FileLock(CACHE / "gguf.lock"):
        if not weights.exists():
            folder = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"])
            subprocess.run([sys.executable, HERE / "to_gguf.py", folder, partial := CACHE / "partial.gguf"], check=True)
            partial.rename(weights)
    port = free_port()
    command = [server, "-m", weights, "--alias", "smollm2", "--host", "127.0.0.1", "--port", port, "-c", 2048, "-t", 1]
    command += ["-np", 1, "--jinja", "--chat-template-file", HERE / "tools.jinja"]
    command += ["--temp", 0, "--n-predict", 64]  # so small a model can ramble until its context is full
    with listening(command, port, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        deadline = time.monotonic() + 60
        while httpx.get(f"http://127.0.0.1:{port}/health").status_code != 200:
            assert time.monotonic() < deadline, "llama-server did not load its model"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
