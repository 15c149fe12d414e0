"""The host: an ASGI app that joins services, agents and endpoints."""

from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from starlette import types as asgi
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import BaseRoute

from roundel._util import as_list
from roundel.agents.agent import Agent
from roundel.chat.prices import GivenPrices, Prices
from roundel.content.caller import Caller
from roundel.errors import UsageError
from roundel.hosting.agents import HostedAgent, Mapping, Select, Target, check_name
from roundel.hosting.auth import Auth, nobody
from roundel.hosting.context import Authorize, RequestContext
from roundel.hosting.endpoints import agui
from roundel.hosting.failures import failure_response
from roundel.hosting.gate import Gate, unauthenticated
from roundel.hosting.health import health_routes
from roundel.hosting.media import MediaPolicy
from roundel.hosting.routing import Routes, as_prefix
from roundel.hosting.signals import on_stop_signal
from roundel.runtime.audit import AuditLog
from roundel.runtime.decisions import Approvals, Runs
from roundel.runtime.durable.durable import Durable
from roundel.runtime.export import export_caller
from roundel.runtime.failures import log, report
from roundel.runtime.feedback import FeedbackListing
from roundel.runtime.feeds import Feeds
from roundel.runtime.inbox import HostedApproval, Inbox
from roundel.runtime.lifespan import running
from roundel.runtime.limits import Limits
from roundel.runtime.listings import ALL, All, Threads
from roundel.runtime.owner_erasure import erase
from roundel.runtime.runtime import ISOLATION_KEY, Runtime
from roundel.runtime.scope import Scope
from roundel.runtime.services import Key, Lifetime, Registration, Services, provided_type, type_name
from roundel.runtime.threads import Thread
from roundel.runtime.tool_check import check_tools
from roundel.runtime.trials import Trial
from roundel.runtime.usage import record_call
from roundel.runtime.usage_reports import UsageReports
from roundel.sessions.store import SessionStore
from roundel.stores import store_from_url

if TYPE_CHECKING:
    from fastapi import APIRouter

    from roundel.knowledge import Embedder, KnowledgeBase, Memory
    from roundel.knowledge.bases import Per
    from roundel.knowledge.setup import SearchSettings, Setup

F = TypeVar("F", bound=Callable[..., Any])
H = TypeVar("H", bound=Callable[[HostedApproval], object])
OnDisconnect = Literal["cancel", "continue"]


class Host:
    """Serves agents. Run it with `uvicorn module:host`, or mount it in an app that has `lifespan=host.lifespan`.

    Args:
        auth: Finds the caller of a request: `ApiKeys`, `Jwt`, `SingleUser`, or any `async (request) -> Caller | None`.
            With None, the host is served only through `router`.
        store: A store or its URL, for agents that have none of their own. The host closes only one that it made.
        redis: A Redis URL, through which any replica can serve a run's live events. Needs the `redis` extra.
        durable: Queues some agents' runs for workers, and finishes them after a crash. Needs the `dbos` extra.
        authorize: Must allow every request, on every endpoint.
        limits: What the host refuses.
        prices: Dollars for a million tokens, by model. They come before the providers' list prices.
        cors_origins: The origins whose pages may call the host.
        media_hosts: The hosts whose URLs a client may pass to a model.
        on_disconnect: Whether a run is cancelled or goes on when its client leaves.
        retention: Delete threads that nobody has written to for this long.
        stored_claims: The claims that are kept with what waits for others, for the run that then goes on in its
            owner's name. The rest are not stored, as they may be credentials.
        heartbeat_seconds: How long a stream may be silent.
        drain_seconds: How long a shutdown lets runs go on before it cancels them.
    """

    def __init__(
        self,
        *,
        auth: Auth | None,
        store: SessionStore | str = "sqlite:///roundel.db",
        redis: str | None = None,
        durable: Durable | None = None,
        authorize: Authorize | None = None,
        limits: Limits | None = None,
        prices: GivenPrices | None = None,
        cors_origins: Collection[str] = (),
        media_hosts: Collection[str] = (),
        on_disconnect: OnDisconnect = "cancel",
        retention: timedelta | float | None = None,
        stored_claims: Collection[str] = (),
        heartbeat_seconds: float = 15,
        drain_seconds: float = 20,
    ) -> None:
        if auth is not None and (not callable(auth) or isinstance(auth, type)):
            raise UsageError("A host needs auth: ApiKeys({...}), Jwt(...), SingleUser() or an async function.")
        if not isinstance(store, str | SessionStore):
            raise UsageError(f'store is a SessionStore or a URL such as "sqlite:///desk.db", not {store!r}.')
        self._retention = retention.total_seconds() if isinstance(retention, timedelta) else retention
        if self._retention is not None and self._retention <= 0:
            raise UsageError("retention must be longer than zero. Leave it out to keep threads for ever.")
        _check_on_disconnect(on_disconnect)
        self._on_disconnect = on_disconnect
        self._drain = drain_seconds
        self._owns_store = isinstance(store, str)
        self.store = store_from_url(store) if isinstance(store, str) else store
        if not isinstance(durable, Durable | None):
            raise UsageError('durable takes Durable(url, agents=["name"]).')
        self._durable = durable
        limits = limits or Limits()
        feeds = Feeds()
        if redis is not None:
            from roundel.runtime.relay import Relay

            feeds.relay = Relay(redis, limits.stream_bytes)
        services = Services([Caller, Request, RequestContext, Scope])
        self.runtime = Runtime(self.store, services, limits, feeds, durable)
        self.runtime.stored_claims = frozenset(as_list(stored_claims))
        if durable:
            self.runtime.stored_claims |= frozenset(durable.claims)
        self.runtime.prices = Prices(prices)
        media = MediaPolicy(media_hosts, self.store)
        self.gate = Gate(self.runtime, auth or nobody, authorize, media, heartbeat_seconds)
        self.threads = Threads(self.runtime)
        self.inbox = Inbox(self.runtime, self.gate.directory.find_stored)
        self.runtime.inbox = self.inbox
        self.approvals = Approvals(self.runtime, self.inbox)
        self.runs = Runs(self.runtime, self.inbox)
        self.audit = AuditLog(self.store)
        self.feedback = FeedbackListing(self.runtime)
        self.usage = UsageReports(self.store)
        self._embedders: list[Embedder] = []
        self._lifespans: list[Callable[[], AbstractAsyncContextManager[None]]] = []
        self._has_given_router = False
        self._router = Routes(self.lifespan)
        self._app: asgi.ASGIApp = self._router
        if cors_origins:
            self._app = CORSMiddleware(
                self._router,
                allow_origins=as_list(cors_origins),
                allow_methods=["GET", "POST", "PUT", "PATCH", "DELETE"],
                allow_headers=["*"],
            )

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if self.gate.auth is nobody and scope["type"] != "lifespan":
            log.error("A host with auth=None refuses every request. Serve it through host.router(caller=...).")
            await failure_response(report(unauthenticated()))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Check and start the host, and afterwards shut it down. No request is served outside of it."""
        self.check()
        workers = self._durable.working(self.runtime) if self._durable else None
        lifetime = running(
            self.runtime, owns_store=self._owns_store, retention=self._retention, drain=self._drain, also=workers
        )
        async with AsyncExitStack() as stack:
            for embedder in self._embedders:
                stack.push_async_callback(embedder.aclose)
            for lifespan in self._lifespans:
                await stack.enter_async_context(lifespan())
            stopping = await stack.enter_async_context(lifetime)
            await stack.enter_async_context(self.inbox.attending())
            with on_stop_signal(stopping.set):
                yield

    def check(self) -> None:
        """Raise on a mapped name that is not registered, a missing dependency, a cycle or a captive dependency."""
        self.gate.directory.check(self.runtime.agents_with_stores())
        self.runtime.services.check()
        check_tools([each.target for each in self.gate.directory.mappings], self.runtime.services)
        if self._durable:
            self._durable.check(self.runtime.services)

    @overload
    def service(self, factory: F, /, *, lifetime: Lifetime = "singleton", concurrent: bool = False) -> F: ...
    @overload
    def service(self, /, *, lifetime: Lifetime = "singleton", concurrent: bool = False) -> Callable[[F], F]: ...
    def service(self, factory: Any = None, /, *, lifetime: Lifetime = "singleton", concurrent: bool = False) -> Any:
        """Register a class, or a factory as the type that it returns or yields. Parameters are injected by type.

        Tool calls take turns with a scoped service, unless `concurrent` says that it is safe to use at once.
        """

        def register(factory: F) -> F:
            kind = provided_type(factory)
            registration = Registration(factory, lifetime, type_name(kind), "service", takes_turns=not concurrent)
            self._register((kind, None), registration)
            return factory

        return register if factory is None else register(factory)

    def agent(
        self,
        name: str,
        *,
        lifetime: Lifetime = "singleton",
        authorize: Authorize | None = None,
        description: str | None = None,
    ) -> Callable[[Callable[..., Any]], HostedAgent]:
        """Register an agent's factory. `authorize` holds wherever the agent is chosen or listed."""
        check_name(name)

        def register(factory: Callable[..., Any]) -> HostedAgent:
            self._register((Agent, name), Registration(factory, lifetime, name, "agent"))
            hosted = HostedAgent(name, factory, lifetime, authorize, description)
            self.gate.directory.agents[name] = hosted
            return hosted

        return register

    def session_store(self, agent: str, *, lifetime: Lifetime = "singleton") -> Callable[[F], F]:
        """Register the factory of one agent's own store. A factory that yields can close the store afterwards."""

        def register(factory: F) -> F:
            self._register((SessionStore, agent), Registration(factory, lifetime, agent, "session store of"))
            return factory

        return register

    def isolation_key(self, provider: F) -> F:
        """Register the function that says who shares conversations. It runs for each request, with injection."""
        self._register(ISOLATION_KEY, Registration(provider, "scoped", type_name(provider), "isolation key provider"))
        return provider

    def on_approval(self, hook: H) -> H:
        """Register a function to call when an approval or a request for a person enters the inbox.

        It is called on one worker, and again later if it raises or takes over 30 s, so it may be called twice.
        """
        self.inbox.hooks.append(hook)
        return hook

    def override(self, target: type | str | HostedAgent, value: object) -> AbstractContextManager[None]:
        """For tests: inside the block, `value` stands in for a service, or for the agent of that name.

        Singletons that were built before keep what they were given, so override those before the host starts.
        """
        name = target.name if isinstance(target, HostedAgent) else target
        return self.runtime.services.override((Agent, name) if isinstance(name, str) else (name, None), value)

    def knowledge(self, name: str, *, per: "Per", **settings: "Unpack[SearchSettings]") -> "KnowledgeBase":
        """Documents in the host's store, apart for each tenant or user, or shared by all. Needs the `knowledge` extra.

        `embedder` is by default the embedded one; with None, only words are searched. `reranker` has the last word.
        """
        from roundel.knowledge import KnowledgeBase

        bases = self.gate.knowledge_bases
        if name in bases:
            raise UsageError(f"The host already has knowledge named {name!r}.")
        bases[name] = KnowledgeBase(self._setup_knowledge(settings), name, per)
        return bases[name]

    def memory(self, *, recall: int = 10, **settings: "Unpack[SearchSettings]") -> "Memory":
        """Facts about each user, for an agent's `use()`. It is shown up to `recall`. The rest is as in `knowledge`."""
        from roundel.knowledge import Memory

        return Memory(self._setup_knowledge(settings), recall)

    def _setup_knowledge(self, settings: "SearchSettings") -> "Setup":
        from roundel.knowledge.setup import Setup

        setup = Setup(self.store, partial(record_call, self.runtime), **settings)
        if setup.embedder:
            self._embedders.append(setup.embedder)
        return setup

    def map_agui(
        self,
        path: str,
        agent: Target | None = None,
        *,
        select: Select | None = None,
        authorize: Authorize | None = None,
        on_disconnect: OnDisconnect | None = None,
    ) -> None:
        """Serve an agent over AG-UI: by name, by registration, as an instance, or whichever `select` returns.

        Selection is not authorization: a caller can reach any agent that the selector returns, unless an
        `authorize` refuses. This mapping's own only narrows the host's and the agent's.
        """
        if agent is None and select is None:
            raise UsageError("map_agui needs an agent or select=.")
        detach = self._detaches(on_disconnect)
        mapping = self._map("AG-UI", path, agent, select, authorize)
        self.add_routes(agui.routes(self.gate, mapping, detach=detach))

    def map_ai_sdk(
        self,
        path: str,
        agent: Target | None = None,
        *,
        select: Select | None = None,
        authorize: Authorize | None = None,
        on_disconnect: OnDisconnect | None = None,
    ) -> None:
        """Serve an agent to the AI SDK's `useChat` and to assistant-ui, in the forms of `map_agui`."""
        from roundel.hosting.endpoints import ai_sdk

        if agent is None and select is None:
            raise UsageError("map_ai_sdk needs an agent or select=.")
        detach = self._detaches(on_disconnect)
        mapping = self._map("AI SDK", path, agent, select, authorize)
        self.add_routes(ai_sdk.routes(self.gate, mapping, detach=detach))

    def map_openai(
        self,
        path: str,
        agent: Target | None = None,
        *,
        select: Select | None = None,
        authorize: Authorize | None = None,
        on_disconnect: OnDisconnect | None = None,
    ) -> None:
        """Serve agents as OpenAI models, in the forms of `map_agui`. With none given, `model` names the agent."""
        from roundel.hosting.endpoints import openai

        detach = self._detaches(on_disconnect)
        mapping = self._map("OpenAI", path, agent, select, authorize)
        self.add_routes(openai.routes(self.gate, mapping, detach=detach))

    def map_a2a(
        self,
        path: str,
        agent: Target | None = None,
        *,
        select: Select | None = None,
        authorize: Authorize | None = None,
        on_disconnect: OnDisconnect | None = None,
        public_url: str | None = None,
        card: dict[str, Any] | None = None,
    ) -> None:
        """Serve an agent over A2A, in the forms of `map_agui`. Needs the `a2a` extra.

        `public_url` is the address that the agent card gives, if it is not the one that requests arrive at.
        `card` sets fields of the card, by their JSON names, such as `version` and `skills`.
        """
        from roundel.hosting.endpoints import a2a

        if agent is None and select is None:
            raise UsageError("map_a2a needs an agent or select=.")
        detach = self._detaches(on_disconnect)
        mapping = self._map("A2A", path, agent, select, authorize)
        self.add_routes(a2a.routes(self.gate, mapping, detach=detach, public_url=public_url, card=card))

    def map_mcp(
        self,
        path: str,
        agent: Target | None = None,
        *,
        select: Select | None = None,
        authorize: Authorize | None = None,
        on_disconnect: OnDisconnect | None = None,
        public_url: str | None = None,
        resource_metadata: dict[str, Any] | None = None,
    ) -> None:
        """Serve an agent as an MCP tool, in the forms of `map_agui`, or with none given all. Needs the `mcp` extra.

        `resource_metadata` sets fields of the OAuth resource metadata, such as `scopes_supported`.
        `public_url` is the address that this gives, if it is not the one that requests arrive at.
        """
        from roundel.hosting.endpoints.mcp import McpEndpoint

        if self.runtime.singletons is not None:
            raise UsageError("Call map_mcp before the host starts.")
        detach = self._detaches(on_disconnect)
        mapping = self._map("MCP", path, agent, select, authorize)
        endpoint = McpEndpoint(self.gate, mapping, detach=detach, public_url=public_url, metadata=resource_metadata)
        self._lifespans.append(endpoint.running)
        self.add_routes(endpoint.routes)

    def map_console(
        self,
        path: str = "/",
        *,
        authorize: Authorize | None = None,
        agent_paths: Sequence[str] = (),
        admin_paths: Sequence[str] = (),
        suggestions: Sequence[str] = (),
        demo_keys: dict[str, str] | None = None,
    ) -> None:
        """Serve a chat with the AG-UI agents, and a back office on `map_admin`, with its user's own credentials.

        Args:
            authorize: Who may use the page. It does not narrow what they may do on the agents' own paths.
            agent_paths: AG-UI paths to offer that the host cannot work out, such as "/shops/acme/support".
            admin_paths: Where to look for an admin API whose path has parameters, such as "/shops/acme/admin".
            suggestions: Prompts to offer in an empty conversation.
            demo_keys: API keys by label, for a switch between callers. Anyone who can load the page gets them.
        """
        from roundel.hosting.console import routes

        console = routes(
            self.gate,
            path,
            authorize=authorize,
            agent_paths=agent_paths,
            admin_paths=admin_paths,
            suggestions=suggestions,
            demo_keys=demo_keys or {},
        )
        self.add_routes(console)

    def map_memory(self, path: str, memory: "Memory", *, authorize: Authorize | None = None) -> None:
        """Let users list and delete what is remembered of them: `GET path`, `DELETE path` and `DELETE path/{id}`."""
        from roundel.hosting.endpoints import memory as endpoint

        self.add_routes(endpoint.routes(self.gate, path, memory, authorize))

    def map_admin(self, path: str = "/admin", *, authorize: Authorize | None = None) -> None:
        """Serve a JSON API for staff, which `path/openapi.json` describes. They reach what their scopes allow."""
        from roundel.hosting.endpoints import admin

        mapping = Mapping("Admin", as_prefix(path), authorize=authorize)
        self.add_routes(admin.routes(self.gate, mapping))

    def map_health(self, path: str = "/health") -> None:
        """Serve `path/live` and `path/ready`, with no auth. Ready means started, not draining, and a working store."""
        self.add_routes(health_routes(self.runtime, path))

    def add_routes(self, routes: Iterable[BaseRoute]) -> None:
        """Add Starlette routes as they are. The host's auth does not cover them."""
        if self._has_given_router and self.gate.auth is nobody:
            raise UsageError("host.router() has only the routes that were mapped before it. Call it last.")
        self._router.add(routes)

    def router(self, *, caller: Any) -> "APIRouter":
        """The routes mapped so far, for FastAPI's `include_router`. The app then starts and stops the host.

        `caller` is `Depends(...)` of a function that gives a `Caller`, or None for 401. It takes the place of `auth`.
        """
        from roundel.hosting.router import build_router

        self._has_given_router = True
        return build_router(self._router.routes, caller, self.runtime, self.lifespan)

    def thread(self, agent: Target, id: str, *, owner: Caller) -> Thread:
        """A handle on one of `owner`'s threads, for your own code to run, read, rename or delete. It reads nothing."""
        return Thread(self.runtime, self.gate.directory.find(agent), id, owner)

    @asynccontextmanager
    async def trial(self, agent: Target, caller: Caller) -> AsyncIterator[Trial]:
        """For `evaluate`. A host that is not running is started for the block, with no workers and no retention."""
        trial = Trial(self.runtime, self.gate.directory.find(agent), caller)
        async with AsyncExitStack() as stack:
            if self.runtime.singletons is None:
                self.check()
                lifetime = running(self.runtime, owns_store=self._owns_store, retention=None, drain=0, also=None)
                await stack.enter_async_context(lifetime)
            await trial.check()
            yield trial

    async def erase(
        self,
        caller: Caller | None = None,
        *,
        tenant: str | All | None = ALL,
        user: str | All = ALL,
        by: Caller | None = None,
    ) -> int:
        """Erase a caller, a `tenant`, or one `user` of a tenant, in every store, and return how many threads went.

        Memories, documents and cached answers go too. Usage and the audit log lose the names, and totals stay.
        A `caller` takes all threads under their isolation key, also if it is shared. `tenant` takes only its own.
        `by` is for the audit log. Unless they erase themselves, they need "roundel:threads:write" in that tenant.
        """
        return await erase(self.runtime, caller, tenant, user, by)

    async def export(self, caller: Caller, *, by: Caller | None = None) -> dict[str, Any]:
        """The threads under this caller's isolation key, in every store, their memory and usage, as plain JSON data."""
        return await export_caller(self.runtime, caller, by)

    async def issue_file(self, caller: Caller, file_id: str) -> None:
        """Let this caller attach a file that you uploaded to the model's provider for them."""
        async with self.runtime.scope_of(caller) as scope:
            await self.gate.media.issue(caller, await self.runtime.isolation_key(scope, caller), file_id)

    def _map(
        self, protocol: str, path: str, agent: Target | None, select: Select | None, authorize: Authorize | None
    ) -> Mapping:
        mapping = Mapping(protocol, as_prefix(path), agent, select, authorize)
        self.gate.directory.add(mapping)
        return mapping

    def _detaches(self, on_disconnect: OnDisconnect | None) -> bool:
        """Whether a mapping's runs go on when their client leaves. Its own setting comes before the host's."""
        setting = on_disconnect or self._on_disconnect
        _check_on_disconnect(setting)
        return setting == "continue"

    def _register(self, key: Key, registration: Registration) -> None:
        if self.runtime.singletons:
            raise UsageError(f"The {registration} was registered after the host started, so it cannot be checked.")
        self.runtime.services.add(key, registration)


def _check_on_disconnect(on_disconnect: OnDisconnect) -> None:
    if on_disconnect not in ("cancel", "continue"):
        raise UsageError(f'on_disconnect is "cancel" or "continue", not {on_disconnect!r}.')
