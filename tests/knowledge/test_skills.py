import subprocess
import sys

import pytest

from roundel import as_agent
from roundel.errors import UsageError
from roundel.knowledge import Skills
from roundel.testing import ScriptedClient, call

SKILL = "---\nname: refunds\ndescription: >\n  How to refund\n  an order.\nmetadata: {v: 2}\n---\nAsk first.\n"


@pytest.fixture
def folder(tmp_path):
    files = {
        "skills/refunds/SKILL.md": SKILL.replace("\n", "\r\n").encode("utf-8-sig"),
        "skills/refunds/references/limits.md": b"At most $100.",
        "skills/refunds/scripts/pay.py": b"print('paid')",
        "skills/refunds/logo.png": b"\x89PNG\0",
        "skills/refunds/.env": b"secret",
        "skills/other/SKILL.md": b"---\nname: other\ndescription: Else.\n---\nsecret",
        "skills/README.md": b"secret",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "skills/refunds/link.md").symlink_to(tmp_path / "skills/README.md")
    return tmp_path / "skills"


async def told(folder, tool, **arguments):
    reply = await as_agent(ScriptedClient(call(tool, **arguments), "Done."), tools=[Skills(folder)]).run("Hi")
    return reply.messages[1].tool_results[0].content


async def test_the_model_sees_names_and_descriptions_and_loads_the_rest(folder):
    model = ScriptedClient("Hello.")
    await as_agent(model, tools=[Skills(folder)]).run("Hi")
    assert model.requests[0].options.instructions.endswith("\n- other: Else.\n- refunds: How to refund an order.")
    files = '["logo.png","references/limits.md","scripts/pay.py"]'
    assert await told(folder, "load_skill", name="refunds") == f"Ask first.\n\nFiles, for `read_skill_file`: {files}"
    assert await told(folder, "read_skill_file", name="refunds", path="references/limits.md") == "At most $100."
    assert await told(folder / "refunds", "read_skill_file", name="refunds", path="scripts/pay.py") == "print('paid')"
    assert "is not text" in await told(folder, "read_skill_file", name="refunds", path="logo.png")
    assert "Choose from: other, refunds" in await told(folder, "load_skill", name="../skills/other")


async def test_no_path_leaves_the_skills_folder(folder):
    for path in [
        "../README.md",
        "../other/SKILL.md",
        str(folder / "README.md"),
        "link.md",
        ".env",
        "a\0",
        "",
        "x" * 5000,
    ]:
        assert "no such file" in await told(folder, "read_skill_file", name="refunds", path=path), path


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Just text", "must begin with a `name:`"),
        ("---\nname: Refunds!\ndescription: x\n---\n", "lower-case"),
        ("---\nname: refunds\ndescription: Use when: asked\n---\n", "in quotes"),
        ("---\nname: other\ndescription: x\n---\n", "Two skills"),
    ],
)
def test_a_faulty_skill_is_named_at_once(folder, text, words):
    (folder / "refunds/SKILL.md").write_text(text)
    with pytest.raises(UsageError, match=words):
        Skills(folder)


def test_skills_and_hosts_need_no_extra_and_knowledge_names_it():
    code = (
        "import sys; sys.modules['numpy'] = None\n"
        "from roundel.hosting import Host, SingleUser\n"
        "assert 'roundel.knowledge' not in sys.modules\n"
        "from roundel.knowledge import Skills\n"
        "Host(auth=SingleUser()).memory()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "roundel[knowledge]" in done.stderr.splitlines()[-1]
