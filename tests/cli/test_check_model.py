"""`roundel check-model`, on a real llama-server and on servers with one fault each."""

import asyncio
import re

import pytest

from tests.providers.stand_ins import StandIn
from tests.providers.upstream import Chat, Reply, upstream

STEPS = ["text", "streaming", "tool round trip", "typed output with tools", "image"]


def results(done):
    rows = [re.split(r"  +", line) for line in done.stdout.splitlines()[1:]]
    return {step: result for step, result, *_ in rows}


async def check(cli, answer, status):
    def in_pieces(request, body):
        reply = answer(request, body)
        return Reply(reply, pause=0.1) if "the sea" in str(body) else reply

    async with upstream(answer=in_pieces) as server:
        cli.env |= {"VLLM_BASE_URL": server.url}
        return await asyncio.to_thread(cli.run, "check-model", "vllm:model", status=status)


@pytest.mark.xdist_group("llama")
def test_a_real_server_passes_and_its_lack_of_vision_is_shown(cli, llama_url):
    cli.env |= {"LLAMA_BASE_URL": llama_url}
    done = cli.run("check-model", "llamacpp:smollm2")
    assert results(done) == dict.fromkeys(STEPS, "pass") | {"image": "skip"}


async def test_a_server_that_does_everything_passes_every_step(cli):
    assert results(await check(cli, StandIn("vllm"), 0)) == dict.fromkeys(STEPS, "pass")


def refuses_results(request, body):
    if body["messages"][-1]["role"] == "tool":
        return Reply({"error": {"message": "The template has no \x1b[31mtool role."}}, 400)
    return StandIn("vllm")(request, body)


def ignores_tools(request, body):
    return StandIn("vllm")(request, {name: body[name] for name in body if name != "tools"})


def ignores_images(request, body):
    return Chat.says("Blue.") if "image_url" in str(body) else StandIn("vllm")(request, body)


@pytest.mark.parametrize(
    ("answer", "failing", "detail"),
    [
        (refuses_results, STEPS[2:4], "The template has no [31mtool role."),
        (ignores_tools, STEPS[2:4], "did not call the tool"),
        (ignores_images, ["image"], "Blue."),
    ],
)
async def test_the_failing_steps_are_named(cli, answer, failing, detail):
    done = await check(cli, answer, 1)
    assert [step for step, result in results(done).items() if result == "FAIL"] == failing
    assert detail in done.stdout
    assert done.stderr.endswith(f"failed at: {', '.join(failing)}.\n")


def test_a_missing_key_is_named(cli):
    assert "OPENAI_API_KEY" in cli.error("check-model", "openai:model")
