"""The options by which several commands narrow what they show."""

from typing import Annotated

from typer import Option

Tenant = Annotated[str | None, Option(help='Only this tenant. "" is the callers who have none.')]
User = Annotated[str | None, Option(help="Only this user.")]
AgentName = Annotated[str | None, Option(help="Only this agent.")]
