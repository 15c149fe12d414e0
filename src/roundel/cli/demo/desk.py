"""A support desk for two shops. Each request gets an agent that was built for the caller's shop."""

from dataclasses import dataclass

from roundel import Agent, ChatClient, SessionStore, Tool, ToolError, as_agent, tool
from roundel.cli.demo.articles import ARTICLES
from roundel.hosting import ApiKeys, Caller, Host
from roundel.middleware import TokenBudget

CALLERS = {"acme-key": Caller(user="ada", tenant="acme"), "globex-key": Caller(user="grace", tenant="globex")}
_SUPERVISING = [
    "refunds:approve",
    "roundel:threads:read",
    "roundel:threads:write",
    "roundel:usage:read",
    "roundel:knowledge:write",
]
SUPERVISORS = {
    "acme-supervisor-key": Caller(user="sue", tenant="acme", scopes=_SUPERVISING),
    "globex-supervisor-key": Caller(user="sam", tenant="globex", scopes=_SUPERVISING),
}
REFUND_LIMIT = 100


@dataclass
class Order:
    item: str
    dollars: int
    status: str
    refunded: bool = False


@dataclass
class Shop:
    name: str
    orders: dict[int, Order]

    def find(self, number: int) -> Order:
        if number not in self.orders:
            raise ToolError(f"There is no order {number}.")
        return self.orders[number]


@dataclass
class HelpCenter:
    """Filled at start-up. Its one tool serves every shop, and searches only the caller's articles."""

    search: Tool


def open_shops() -> dict[str | None, Shop]:
    """Stands in for your database. Both shops have the orders 1001 and 1003."""
    acme = {
        1001: Order("rocket skates", 95, "on a truck to Phoenix"),
        1002: Order("anvil", 80, "delivered"),
        1003: Order("jet pack", 450, "delivered"),
    }
    globex = {
        1001: Order("laser pointer", 45, "at the depot in Oslo"),
        1003: Order("telescope", 300, "delivered"),
        2002: Order("hammock", 60, "being packed"),
    }
    return {"acme": Shop("Acme", acme), "globex": Shop("Globex", globex)}


def create_desk(client: ChatClient, store: SessionStore | str = "sqlite://") -> Host:
    """The desk on any model, with AG-UI at /support, the AI SDK at /chat, staff at /admin and the console at /.

    By default it stores in memory.
    """
    host, shops = Host(auth=ApiKeys(CALLERS | SUPERVISORS), store=store), open_shops()
    articles = host.knowledge("articles", per="tenant")

    @host.service
    async def help_center() -> HelpCenter:
        for caller in CALLERS.values():
            await articles.of(caller).add(*ARTICLES[caller.tenant])
        return HelpCenter(articles.as_tool(name="search_help", description="Look up the shop's policies.", limit=1))

    @host.service(lifetime="scoped")
    def shop(caller: Caller) -> Shop:
        return shops[caller.tenant]

    @host.agent("support", lifetime="scoped", description="Looks up and refunds orders.")
    def support(shop: Shop, help_center: HelpCenter) -> Agent:
        # The tools close over this caller's shop, so nothing that the model says can reach another's orders.
        async def look_up_order(number: int) -> str:
            """Get an order's status, item and price."""
            order = shop.find(number)
            status = "refunded" if order.refunded else order.status
            return f"Order {number} ({order.item}, ${order.dollars}) is {status}."

        def who_approves(number: int) -> str | None:
            """A supervisor, by their scope, or else the customer."""
            return "refunds:approve" if shop.find(number).dollars > REFUND_LIMIT else None

        @tool(approver=who_approves)
        async def refund_order(number: int) -> str:
            """Give the customer their money back."""
            order = shop.find(number)
            if order.refunded:
                raise ToolError(f"Order {number} was already refunded.")
            order.refunded = True
            return f"Refunded ${order.dollars} for order {number} ({order.item})."

        instructions = f"You are the support assistant of the shop {shop.name}. Be brief. Never guess about an order."
        agent = as_agent(client, instructions=instructions, tools=[look_up_order, refund_order, help_center.search])
        return agent.use(TokenBudget(5_000_000, per="tenant", period="month"))

    host.map_agui("/support", support)
    host.map_ai_sdk("/chat", support)
    host.map_admin("/admin")
    # For the demo only: whoever can load the page gets these keys.
    keys = {
        "Acme customer": "acme-key",
        "Acme supervisor": "acme-supervisor-key",
        "Globex customer": "globex-key",
        "Globex supervisor": "globex-supervisor-key",
    }
    suggestions = ["Where is order 1001?", "Refund order 1001", "Refund order 1003", "What is your return policy?"]
    host.map_console("/", demo_keys=keys, suggestions=suggestions)
    return host
