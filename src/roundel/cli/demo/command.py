"""`roundel demo`."""

from functools import partial
from typing import Annotated

from typer import Option

from roundel import ChatClient, providers
from roundel.cli import server
from roundel.cli.background import Background
from roundel.cli.demo.desk import CALLERS, create_desk
from roundel.cli.demo.examples import desk_client
from roundel.cli.demo.supervisor import print_how_to_decide, supervise
from roundel.cli.output import note
from roundel.cli.terminal import converse_over_agui
from roundel.errors import UsageError

_KEYS = {caller.tenant or "": key for key, caller in CALLERS.items()}
_BANNER = """\
The support desk is at {url}. Ctrl-C stops it.
Open {page} in a browser to talk to it.
Its tenants' keys are {keys}. Ask as {tenant}:

curl -N {url} -H 'Authorization: Bearer {key}' -H 'Content-Type: application/json' -d '{body}'

Or talk to it: roundel chat {url} --key {key}
A refund over $100, as of order 1003, goes to a supervisor. How to decide it will be printed here."""
_BODY = '{"threadId":"t1","runId":"r1","messages":[{"id":"m1","role":"user","content":"Where is order 1001?"}]}'


def demo(
    chat: Annotated[bool, Option("--chat", help="Talk to the desk in the terminal.")] = False,
    tenant: Annotated[str, Option(help=f"Who you are: {' or '.join(_KEYS)}.")] = "acme",
    port: Annotated[int | None, Option(min=0, max=65535, show_default="8000, or any free one with --chat")] = None,
    model: Annotated[str, Option(help="Such as openai:NAME, ollama:NAME or local:NAME.")] = "local",
) -> None:
    """Run a support desk for two tenants. It needs no key."""
    if tenant not in _KEYS:
        raise UsageError(f"There is no tenant {tenant!r}. Choose {' or '.join(_KEYS)}.")
    listener = server.listen(port if port is not None else 0 if chat else 8000)
    host, key, url = create_desk(_client(model)), _KEYS[tenant], f"{server.url_of(listener)}/support"
    if not chat:
        host.on_approval(partial(print_how_to_decide, server.url_of(listener)))
        keys, page = " and ".join(_KEYS.values()), f"{server.url_of(listener)}/"
        return server.run(
            host, listener, _BANNER.format(url=url, page=page, keys=keys, tenant=tenant, key=key, body=_BODY)
        )
    with Background() as background, server.running(host, listener, background):
        note(f'Talking to {url} as {tenant}. Try "Where is order 1001?", or a refund of order 1001 or 1003.')
        converse_over_agui(
            url, {"authorization": f"Bearer {key}"}, background, after_turn=partial(supervise, host, tenant, background)
        )


def _client(model: str) -> ChatClient:
    client = desk_client(model)
    if isinstance(client, providers.Local):
        note(f"Loading {client.model} ...")
        client.load()
    return client
