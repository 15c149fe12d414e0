"""Builds and closes the services of one request, or a host's singletons."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

from roundel._util import Class
from roundel.errors import UsageError
from roundel.runtime.loans import Loan, Queues, current_loan
from roundel.runtime.services import Key, Registration, Services, key_name, type_name

T = TypeVar("T")
log = logging.getLogger("roundel.hosting")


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
        loan = current_loan(self._queues)
        if loan:
            held_ids = set(map(id, held))
            keys: list[Key] = [(kind, None) for kind in kinds]
            keys += [key for key, built in self._built.items() if id(built) in held_ids]
            await loan.take({used for key in keys for used in self._services.used_by(key)})

    def check_without_request(self, key: Key, purpose: str) -> None:
        """Raise if a service needs something that only an HTTP request brings."""
        services = self._services
        if key in services.overrides:
            return
        chain = services.way_to(key, services.given - self._built.keys())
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
        """For Roundel: a service by its key, with no wait for a tool call's turn."""
        services = self._services
        if self._closed:
            raise UsageError(f"{type_name(key[0])} was asked for after its request ended and its services closed.")
        if key in services.overrides:
            return services.overrides[key]
        if key in self._built:
            return self._built[key]
        registration = services.registrations.get(key)
        if registration is None:
            raise UsageError(f"{key_name(key)} is not registered, or exists only during a request.")
        if registration.lifetime == "singleton" and self._root:
            return await self._root.resolve(key)
        if registration.lifetime == "transient":
            return await self._build(registration)
        if key in self._building:  # parallel tools may ask at once
            await self._wait_until_built(key)
            return await self.resolve(key)
        self._building[key] = None
        try:
            built = await self._build(registration)
            self._built[key] = built
        finally:
            is_built = self._building.pop(key)
            if is_built:
                is_built.set()
        return built

    async def _wait_until_built(self, key: Key) -> None:
        is_built = self._building[key] or asyncio.Event()
        self._building[key] = is_built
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
        self._open = [(registration, factory) for registration, factory in self._open if registration in staying]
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
        if isinstance(manager, AbstractAsyncContextManager):
            yield await stack.enter_async_context(manager)
        else:
            yield stack.enter_context(manager)


async def _finish(factory: AsyncGenerator[Any, None] | Generator[Any, None, None]) -> None:
    if isinstance(factory, AsyncGenerator):
        await anext(factory, None)
        await factory.aclose()
    else:
        next(factory, None)
        factory.close()
