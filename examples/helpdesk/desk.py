"""The agent, its tools, and the host that serves them."""

import logging
import os
from collections.abc import AsyncIterator

from fastapi import Request
from sqlalchemy import select, update
from sqlalchemy.ext.asyncio import AsyncSession

from roundel import Agent, ChatClient, Injected, ToolContext, ToolError, as_agent, tool
from roundel.hosting import Caller, Host
from roundel.middleware import CostBudget, Redact
from roundel.providers import client_for

from .tables import Export, Order, Shop, User, digest, sessions

SUPERVISOR = ["refunds:approve", "roundel:threads:read", "roundel:threads:write", "roundel:usage:read"]
SUPERVISOR += ["roundel:knowledge:write"]
log = logging.getLogger("helpdesk")


async def sign_in(request: Request) -> Caller | None:
    key = request.headers.get("authorization", "").removeprefix("Bearer ")
    async with sessions() as db:
        user = await db.scalar(select(User).where(User.key_digest == digest(key)))
    if user is None:
        return None
    return Caller(user.id, user.shop, scopes=SUPERVISOR if user.is_supervisor else [])


host = Host(auth=sign_in, store=os.environ.get("HELPDESK_STORE", "sqlite:///conversations.db"))
articles = host.knowledge("articles", per="tenant")
memory = host.memory()


@host.service
def model() -> ChatClient:
    return client_for(os.environ.get("HELPDESK_MODEL", "openai:gpt-6-luna"))


@host.service(lifetime="scoped")
async def database() -> AsyncIterator[AsyncSession]:
    """Each use is a transaction of its own, so that no connection is held while the model writes."""
    async with sessions() as db:
        yield db


@host.service(lifetime="scoped")
async def shop(caller: Caller, db: AsyncSession) -> Shop:
    async with db.begin():
        return await db.get_one(Shop, caller.tenant)


async def look_up_orders(caller: Caller, db: Injected[AsyncSession]) -> list[dict]:
    """List the customer's orders."""
    columns = select(Order.id, Order.item, Order.dollars, Order.status, Order.is_refunded)
    async with db.begin():
        rows = await db.execute(columns.where(Order.user == caller.user))
    return [row._asdict() for row in rows]


async def refund(order: int, dollars: int, caller: Caller, db: Injected[AsyncSession]) -> str:
    """Refund an order in full. `dollars` is its price."""
    # The price is checked, or a model could name a small one to get past the supervisor.
    unpaid = update(Order).filter_by(id=order, user=caller.user, dollars=dollars, is_refunded=False)
    async with db.begin():
        changed = await db.execute(unpaid.values(is_refunded=True))
    if changed.rowcount == 0:
        raise ToolError(f"The customer has no order {order} of ${dollars} that is still to be refunded.")
    return f"Refunded ${dollars} for order {order}."


async def export_orders(ctx: ToolContext, caller: Caller, db: Injected[AsyncSession]):
    """Make a file of all the customer's orders."""
    later = ctx.defer("The export will be ready within an hour.", expires_in=3 * 3600)
    async with db.begin():
        db.add(Export(user=caller.user, later_id=later.id))
    return later


async def ask_for_person(reason: str, ctx: ToolContext) -> str:
    """Ask a member of staff to join the conversation."""
    ctx.ask_for_person(reason)
    return "A colleague has been asked."


@host.agent("support", lifetime="scoped")
def support(model: ChatClient, shop: Shop) -> Agent:
    gated_refund = tool(refund, approval=lambda dollars: dollars > shop.refund_limit, approver="refunds:approve")
    tools = [look_up_orders, gated_refund, export_orders, ask_for_person, articles.as_tool()]
    agent = as_agent(model, instructions=shop.instructions, tools=tools)
    return agent.use(Redact("card", "iban"), CostBudget(shop.monthly_budget, per="tenant", period="month"), memory)


@host.on_approval
async def tell_supervisors(approval) -> None:
    """Send your mail from here."""
    log.warning("A supervisor of %s is needed in thread %s.", approval.owner.tenant, approval.thread)


host.map_agui("/support", support)
host.map_memory("/memory", memory)
host.map_admin("/admin")
host.map_console("/console")
