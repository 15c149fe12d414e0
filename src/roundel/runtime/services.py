"""Dependency injection: what is registered, whether it can work, and the scopes that build it."""

import asyncio
import inspect
import logging
import typing
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Literal, TypeAlias, TypeVar

from roundel._util import Class
from roundel.errors import UsageError
from roundel.runtime.loans import Loan, Queues, current_loan

T = TypeVar("T")
log = logging.getLogger("roundel.hosting")

Lifetime: TypeAlias = Literal["singleton", "scoped", "transient"]
Key: TypeAlias = tuple[object, str | None]
"""A type, and for agents and their stores a name."""
_MISSING: Any = object()


class Registration:
    """How one service is built. A factory may be sync or async, and may yield to clean up afterwards.

    With `takes_turns`, parallel tool calls may not use the service, or the scoped ones that it was built from, at once.
    """

    def __init__(
        self, factory: Callable[..., Any], lifetime: Lifetime, name: str, kind: str, *, takes_turns: bool = False
    ) -> None:
        if lifetime not in ("singleton", "scoped", "transient"):
            raise UsageError(f'lifetime is "singleton", "scoped" or "transient", not {lifetime!r}.')
        self.factory = factory
        self.lifetime = lifetime
        self.name = name
        self.kind = kind
        self.needs: dict[str, Key] = {}
        self.yields = _yields(factory)
        self.takes_turns = takes_turns and lifetime != "singleton"

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}'"


def signature(factory: Callable[..., Any]) -> inspect.Signature:
    """A factory's signature, with its annotations resolved."""
    try:
        return inspect.signature(factory, eval_str=True)
    except NameError as error:
        raise UsageError(
            f"An annotation of {type_name(factory)} cannot be resolved: {error}. "
            "Define or import the type at the top level of its module, above the factory."
        ) from error


def provided_type(factory: Callable[..., Any]) -> object:
    """The type that a class or a factory function is registered as."""
    if isinstance(factory, type):
        return factory
    returned = signature(factory).return_annotation
    if returned in (inspect.Signature.empty, None):
        raise UsageError(f"Service {type_name(factory)} needs a return annotation: that is the type it provides.")
    return typing.get_args(returned)[0] if _yields(factory) and typing.get_args(returned) else returned


def _yields(factory: Callable[..., Any]) -> bool:
    plain = inspect.unwrap(factory)
    return inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain)


def type_name(kind: object) -> str:
    return getattr(kind, "__name__", None) or repr(kind)


class Services:
    """A host's registrations. `given` names the types that each request's scope is handed."""

    def __init__(self, given: Collection[type]) -> None:
        self.registrations: dict[Key, Registration] = {}
        self.overrides: dict[Key, Any] = {}
        self.given: set[Key] = {(kind, None) for kind in given}
        self.any_takes_turns = False

    def add(self, key: Key, registration: Registration) -> None:
        if key in self.registrations or key in self.given:
            raise UsageError(f"The {registration} is already provided. In a test, use host.override().")
        self.registrations[key] = registration
        self.any_takes_turns |= registration.takes_turns

    def provides(self, kind: object) -> bool:
        """Whether a request's scope has a service of this type."""
        return (kind, None) in self.registrations or (kind, None) in self.given

    def needed_for(self, key: Key) -> list[Registration]:
        """A service's registration, and those of all that it is built from."""
        registration = self.registrations.get(key)
        if registration is None:
            return []
        return [registration, *(each for need in registration.needs.values() for each in self.needed_for(need))]

    def way_to(self, key: Key, wanted: Collection[Key]) -> list[str]:
        """A chain of dependencies from this service to one of those, if there is one."""
        name = key[1] or type_name(key[0])
        if key in wanted:
            return [name]
        needs = self.registrations[key].needs.values() if key in self.registrations else ()
        return next(([name, *chain] for each in needs if (chain := self.way_to(each, wanted))), [])

    def used_by(self, key: Key) -> set[Key]:
        """The scoped services that a tool call must have to itself, to use this one."""
        registration = self.registrations.get(key)
        if registration is None or not registration.takes_turns:
            return set()
        used = {key} if registration.lifetime == "scoped" else set()
        return used.union(*map(self.used_by, registration.needs.values()))

    def used_to_build(self, key: Key) -> set[Key]:
        """The same for running its factory, and those of the services that it needs."""
        needs = self.registrations[key].needs.values() if key in self.registrations else ()
        return self.used_by(key).union(*map(self.used_to_build, needs))

    @contextmanager
    def override(self, key: Key, value: object) -> Iterator[None]:
        if key not in self.registrations:
            raise UsageError(f"{key[1] or type_name(key[0])} is not registered, so it cannot be overridden.")
        before = self.overrides.get(key, _MISSING)
        self.overrides[key] = value
        try:
            yield
        finally:
            if before is _MISSING:
                del self.overrides[key]
            else:
                self.overrides[key] = before

    def check(self) -> None:
        """Fail on a missing dependency, a cycle or a captive dependency, without building anything."""
        for registration in self.registrations.values():
            registration.needs = self._needs(registration)
        sound: set[Key] = set()
        for key in self.registrations:
            self._walk([key], sound)

    def _needs(self, registration: Registration) -> dict[str, Key]:
        needs: dict[str, Key] = {}
        for name, parameter in signature(registration.factory).parameters.items():
            key: Key = (parameter.annotation, None)
            options = [kind for kind in typing.get_args(key[0]) if kind is not type(None)]
            if key not in self.registrations and len(options) == 1 and key[0] == typing.Optional[options[0]]:  # noqa: UP045
                key = (options[0], None)
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.default is not parameter.empty and key not in self.registrations and key not in self.given:
                continue
            if parameter.annotation is parameter.empty:
                raise UsageError(f"Parameter '{name}' of {registration} needs a type annotation to be injected.")
            needs[name] = key
        return needs

    def _walk(self, path: list[Key], sound: set[Key]) -> None:
        owner = self.registrations[path[-1]]
        for key in owner.needs.values():
            needed = self.registrations.get(key)
            name = type_name(key[0])
            if key in path:
                raise UsageError(
                    f"Services depend on each other in a cycle ({self._chain([*path, key])}). "
                    "Move what they share into a service of its own."
                )
            if needed is None and key not in self.given:
                raise UsageError(
                    f"The {owner} needs {name}, which is not registered ({self._chain([*path, key])}). "
                    f"Register a factory that returns {name} with @host.service."
                )
            if needed and key not in sound:
                self._walk([*path, key], sound)
            if owner.lifetime == "singleton" and (lifetime := self._lifetime(key)) != "singleton":
                raise UsageError(
                    f"Singleton {owner} needs {name}, which is {lifetime} ({self._chain(path + self._cause(key))}). "
                    f"The first caller's {name} would be served to everyone. "
                    f"Register '{owner.name}' with lifetime=\"scoped\"."
                )
        sound.add(path[-1])

    def _lifetime(self, key: Key) -> Lifetime:
        return "scoped" if key in self.given else self.registrations[key].lifetime

    def _cause(self, key: Key) -> list[Key]:
        """A chain from a short-lived service down to what makes it so."""
        needs = self.registrations[key].needs.values() if key in self.registrations else ()
        return [key, *next((self._cause(each) for each in needs if self._lifetime(each) != "singleton"), [])]

    def _chain(self, path: list[Key]) -> str:
        return " -> ".join(name or type_name(kind) for kind, name in path)


class Scope:
    """The services of one request, or a host's singletons."""

    __slots__ = ("_building", "_built", "_closed", "_open", "_queues", "_root", "_services")

    def __init__(self, services: Services, root: "Scope | None" = None) -> None:
        self._services = services
        self._root = root
        self._built: dict[Key, Any] = {}
        self._building: dict[Key, asyncio.Event | None] = {}  # with an event once anybody waits
        self._open: list[tuple[Registration, Any]] = []
        self._closed = False
        self._queues: Queues = {}

    def provides(self, kind: object) -> bool:
        """Whether there is a service of this type."""
        return self._services.provides(kind)

    def new_loan(self, deadline: asyncio.Timeout) -> Loan | None:
        """For a tool call to hold while it runs. None in a host where no call ever has to wait."""
        if not self._services.any_takes_turns:
            return None
        return Loan(self._queues, current_loan(self._queues), deadline)

    async def borrow(self, kinds: Iterable[object], held: Iterable[object]) -> None:
        """In a tool call, wait for the services of these types, and for those among the objects that the tool holds."""
        if loan := current_loan(self._queues):
            held_ids = set(map(id, held))
            keys: list[Key] = [(kind, None) for kind in kinds]
            keys += [key for key, built in self._built.items() if id(built) in held_ids]
            await loan.take({used for key in keys for used in self._services.used_by(key)})

    def check_without_request(self, key: Key, purpose: str) -> None:
        """Raise if a service needs something that only an HTTP request brings."""
        services = self._services
        chain = [] if key in services.overrides else services.way_to(key, services.given - self._built.keys())
        if chain:
            raise UsageError(
                f"The {services.registrations[key]} needs the HTTP request, and {purpose} has none "
                f"({' -> '.join(chain)}). Depend on Caller instead."
            )

    def give(self, values: Mapping[type, object]) -> None:
        """Hand the scope its request's own objects."""
        for kind, value in values.items():
            self._built[kind, None] = value

    async def get(self, kind: Class[T], name: str | None = None) -> T:
        """The service of this type. An agent or its store is asked for by name: `get(Agent, "support")`.

        A tool call waits for its turn with a scoped service, and then has it to itself until the call ends.
        """
        return await self._resolve_on_loan((kind, name))  # type: ignore[no-any-return]

    async def _resolve_on_loan(self, key: Key) -> Any:
        loan = current_loan(self._queues)
        if loan is None:
            return await self.resolve(key)
        await loan.take(self._services.used_by(key))
        if key in self._built:
            return await self.resolve(key)
        # A service that is safe to share may still be built from one that is not.
        with loan.briefly() as building:
            await building.take(self._services.used_to_build(key))
            return await self.resolve(key)

    async def resolve(self, key: Key) -> Any:
        services = self._services
        if self._closed:
            raise UsageError(f"{type_name(key[0])} was asked for after its request ended and its services closed.")
        if key in services.overrides:
            return services.overrides[key]
        if (built := self._built.get(key, _MISSING)) is not _MISSING:
            return built
        if (registration := services.registrations.get(key)) is None:
            raise UsageError(f"{key[1] or type_name(key[0])} is not registered, or exists only during a request.")
        if registration.lifetime == "singleton" and self._root:
            return await self._root.resolve(key)
        if registration.lifetime == "transient":
            return await self._build(registration)
        if key in self._building:  # parallel tools may ask at once
            await self._wait_until_built(key)
            return await self.resolve(key)
        self._building[key] = None
        try:
            built = self._built[key] = await self._build(registration)
        finally:
            if is_built := self._building.pop(key):
                is_built.set()
        return built

    async def _wait_until_built(self, key: Key) -> None:
        is_built = self._building[key] = self._building[key] or asyncio.Event()
        await is_built.wait()

    async def _build(self, registration: Registration) -> Any:
        arguments = {}
        for name, key in registration.needs.items():
            arguments[name] = await self.resolve(key)
        made = registration.factory(**arguments)
        if type(made) is CoroutineType:
            return await made
        if registration.yields and type(made) not in (AsyncGeneratorType, GeneratorType):
            made = _entered(made)  # the factory is decorated as a context manager
        if type(made) is AsyncGeneratorType:
            value = await anext(made)
        elif type(made) is GeneratorType:
            value = next(made)
        else:
            return made
        if self._closed:  # while it was being built, by a task that outlived the run
            await _finish(made)
            raise UsageError(f"The {registration} was asked for as its request ended.")
        self._open.append((registration, made))
        return value

    async def aclose(self, *, but: Key | None = None) -> list[Exception]:
        """Resume each factory that yielded, last first, and return what they raised. `but` and all it needs stay open.

        A run's failure is not thrown into them: what its tools did has happened, and must not be rolled back.
        """
        self._closed = True
        self._built.clear()
        if not self._open:
            return []
        staying = self._services.needed_for(but) if but else []
        closing = [factory for registration, factory in self._open if registration not in staying]
        self._open = [each for each in self._open if each[0] in staying]
        errors: list[Exception] = []
        cancelled = None
        for factory in reversed(closing):
            try:
                await _finish(factory)
            except asyncio.CancelledError as error:
                cancelled = error
            except Exception as error:
                log.exception("A service failed while closing.")
                errors.append(error)
        if cancelled:
            raise cancelled
        return errors


async def _entered(manager: Any) -> AsyncGenerator[Any, None]:
    async with AsyncExitStack() as stack:
        is_async = isinstance(manager, AbstractAsyncContextManager)
        yield await stack.enter_async_context(manager) if is_async else stack.enter_context(manager)


async def _finish(factory: AsyncGenerator[Any, None] | Generator[Any, None, None]) -> None:
    if isinstance(factory, AsyncGenerator):
        await anext(factory, None)
        await factory.aclose()
    else:
        next(factory, None)
        factory.close()
