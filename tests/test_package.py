"""The wheel, installed outside the checkout with no extra."""

import re
import subprocess
import sys
import zipfile

import httpx
import pytest

from tests.support.programs import ROOT, free_port, listening

pytestmark = [pytest.mark.xdist_group("package"), pytest.mark.timeout(600)]  # the first run downloads the dependencies

AGENT = """
from roundel import as_agent
from roundel.testing import ScriptedClient

agent = as_agent(ScriptedClient(otherwise="Packed."), name="packed")
"""


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, ROOT)  # by way of the source distribution
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    source = ROOT / "src"
    files = {str(path.relative_to(source)) for path in source.glob("roundel/**/*.*") if path.suffix != ".pyc"}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {"roundel/py.typed", "roundel/hosting/console/static/index.html"} <= packed
    assert packed == files


def test_roundel_serve_works_with_no_extra(wheel, tmp_path):
    venv, port = tmp_path / "venv", free_port()
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, "--constraint", ROOT / "constraints.txt", wheel)
    (tmp_path / "mine.py").write_text(AGENT)
    message = {"role": "user", "content": "Hi"}

    with (
        listening([venv / "bin/roundel", "serve", "mine:agent", "--port", port], port, cwd=tmp_path),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http,
    ):
        folder = re.search(r'src="(.*)main.js"', http.get("/").text)[1]
        for script in ("main.js", "chat/chat.js", "vendor/preact.js"):
            assert http.get(f"/{folder}{script}").headers["content-type"].startswith("text/javascript")
        run = http.post("/agent", json={"threadId": "t", "runId": "r", "messages": [{"id": "1", **message}]})
        assert "Packed." in run.text and "RUN_FINISHED" in run.text
        completion = http.post("/v1/chat/completions", json={"model": "packed", "messages": [message]})
        assert completion.json()["choices"][0]["message"]["content"] == "Packed."
