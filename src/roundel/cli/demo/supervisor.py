"""Lets whoever runs the demo stand in for a shop's supervisor."""

from roundel.cli.background import Background
from roundel.cli.demo.desk import SUPERVISORS
from roundel.cli.output import note, plain
from roundel.cli.terminal import decide
from roundel.hosting import Host
from roundel.runtime.inbox import HostedApproval

_KEYS = {caller.tenant: key for key, caller in SUPERVISORS.items()}
_HOW_TO_DECIDE = """
A refund of order {number} waits for the supervisor of {tenant}. Switch to them in the page and open the inbox.
Or approve it from another terminal, or say false:

curl {url} -H 'Authorization: Bearer {key}' -H 'Content-Type: application/json' -d '{{"approved":true}}'"""


def print_how_to_decide(base_url: str, approval: HostedApproval) -> None:
    """A command to paste. An application would send a mail."""
    assert approval.call
    tenant = approval.owner.tenant
    url = f"{base_url}/admin/approvals/{approval.id}/decision"
    text = _HOW_TO_DECIDE.format(number=approval.call.arguments["number"], tenant=tenant, url=url, key=_KEYS[tenant])
    print(plain(text), flush=True)


def supervise(host: Host, tenant: str, background: Background) -> None:
    """Ask in the terminal about whatever waits, and show what the customer is then told."""
    supervisor = SUPERVISORS[_KEYS[tenant]]

    async def waiting() -> list[HostedApproval]:
        return [approval async for approval in host.approvals.list(by=supervisor)]

    for approval in background.run(waiting()):
        note(f"Now you are the supervisor of {tenant}.")
        run = background.run(host.approvals.decide(decide(approval), by=supervisor))
        print(plain(background.run(run.response()).text), flush=True)
