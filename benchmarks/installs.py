"""Installs the peers. Each Python one gets an environment of its own in the user's cache folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
CACHE = USER_CACHE / "roundel-bench"
AI_SDK = Path(__file__).parent / "peers/ai_sdk"
REQUIREMENTS = {
    "maf": ["agent-framework-core==1.26.0", "agent-framework-ag-ui==1.8.1", "agent-framework-openai==1.18.2"],
    "pydantic_ai": ["pydantic-ai-slim[openai,ag-ui]==2.85.0", "fastapi"],
    "agno": ["agno[os,agui,openai]==3.1.10"],
    "langgraph": ["langgraph==1.3.6", "ag-ui-langgraph==0.0.47", "langchain", "langchain-openai", "fastapi"],
    "openai_agents": ["openai-agents==0.30.0"],
    "floor": ["aiohttp", "msgspec"],
}


def python_for(name: str) -> str:
    """The interpreter that has this contestant's packages, which are installed first if need be."""
    if name == "roundel":
        return sys.executable
    uv = [sys.executable, "-m", "uv", "--quiet"]
    python = CACHE / name / "bin/python"
    if not python.exists():
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, CACHE / name], check=True)
    packages = ["uvicorn[standard]", *REQUIREMENTS[name]]
    subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", python, *packages], check=True)
    return str(python)


def node_for_ai_sdk(node: str | None) -> str:
    """Install the AI SDK's locked packages, and return the `node` to run it with.

    That is the given one, or the one that .ci/run installs, or the first on PATH.
    """
    search_path = os.pathsep.join([str(USER_CACHE / "roundel/node/bin"), os.environ["PATH"]])
    found = shutil.which(node or "node", path=search_path)
    if found is None:
        raise SystemExit("The AI SDK needs Node 22 or later. Name one with --node, or leave ai_sdk out of --against.")
    found = os.path.abspath(found)
    env = os.environ | {"PATH": os.pathsep.join([os.path.dirname(found), search_path])}
    install = ["npm", "ci", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund", "--loglevel", "error"]
    subprocess.run(install, cwd=AI_SDK, env=env, stdout=subprocess.DEVNULL, check=True)
    print("The AI SDK runs on Node", subprocess.check_output([found, "--version"], text=True).strip())
    return found
