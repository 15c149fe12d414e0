"""Dependency injection: what is registered, and whether it can work. A `Scope` builds it."""

import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from roundel.errors import UsageError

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
    if _yields(factory) and typing.get_args(returned):  # such as Iterator[Database]
        return typing.get_args(returned)[0]
    return returned


def _yields(factory: Callable[..., Any]) -> bool:
    plain = inspect.unwrap(factory)
    return inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain)


def type_name(kind: object) -> str:
    return getattr(kind, "__name__", None) or repr(kind)


def key_name(key: Key) -> str:
    """What an error calls a service."""
    kind, name = key
    return name or type_name(kind)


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
        needed = [registration]
        for need in registration.needs.values():
            needed += self.needed_for(need)
        return needed

    def way_to(self, key: Key, wanted: Collection[Key]) -> list[str]:
        """A chain of dependencies from this service to one of those, if there is one."""
        if key in wanted:
            return [key_name(key)]
        for need in self._needs_of(key):
            chain = self.way_to(need, wanted)
            if chain:
                return [key_name(key), *chain]
        return []

    def used_by(self, key: Key) -> set[Key]:
        """The scoped services that a tool call must have to itself, to use this one."""
        registration = self.registrations.get(key)
        if registration is None or not registration.takes_turns:
            return set()
        used = {key} if registration.lifetime == "scoped" else set()
        return used.union(*map(self.used_by, registration.needs.values()))

    def used_to_build(self, key: Key) -> set[Key]:
        """The scoped services that a tool call must have to itself, to run this one's factory and those below it."""
        return self.used_by(key).union(*map(self.used_to_build, self._needs_of(key)))

    @contextmanager
    def override(self, key: Key, value: object) -> Iterator[None]:
        if key not in self.registrations:
            raise UsageError(f"{key_name(key)} is not registered, so it cannot be overridden.")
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
            registration.needs = self._read_parameters(registration)
        sound: set[Key] = set()
        for key in self.registrations:
            self._walk([key], sound)

    def _needs_of(self, key: Key) -> Iterable[Key]:
        registration = self.registrations.get(key)
        return registration.needs.values() if registration else ()

    def _read_parameters(self, registration: Registration) -> dict[str, Key]:
        needs: dict[str, Key] = {}
        for name, parameter in signature(registration.factory).parameters.items():
            key: Key = (parameter.annotation, None)
            if key not in self.registrations:
                key = (_without_none(parameter.annotation), None)
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.default is not parameter.empty and key not in self.registrations and key not in self.given:
                continue
            if parameter.annotation is parameter.empty:
                raise UsageError(f"Parameter '{name}' of {registration} needs a type annotation to be injected.")
            needs[name] = key
        return needs

    def _walk(self, path: list[Key], sound: set[Key]) -> None:
        """Check the last service of this chain of dependencies, and all below it that are not yet known as `sound`."""
        owner = self.registrations[path[-1]]
        for key in owner.needs.values():
            needed = self.registrations.get(key)
            name = type_name(key[0])
            if key in path:
                raise UsageError(
                    f"Services depend on each other in a cycle ({_chain([*path, key])}). "
                    "Move what they share into a service of its own."
                )
            if needed is None and key not in self.given:
                raise UsageError(
                    f"The {owner} needs {name}, which is not registered ({_chain([*path, key])}). "
                    f"Register a factory that returns {name} with @host.service."
                )
            if needed and key not in sound:
                self._walk([*path, key], sound)
            lifetime = self._lifetime(key)
            if owner.lifetime == "singleton" and lifetime != "singleton":
                raise UsageError(
                    f"Singleton {owner} needs {name}, which is {lifetime} ({_chain(path + self._cause(key))}). "
                    f"The first caller's {name} would be served to everyone. "
                    f"Register '{owner.name}' with lifetime=\"scoped\"."
                )
        sound.add(path[-1])

    def _lifetime(self, key: Key) -> Lifetime:
        return "scoped" if key in self.given else self.registrations[key].lifetime

    def _cause(self, key: Key) -> list[Key]:
        """A chain from a short-lived service down to what makes it so."""
        for need in self._needs_of(key):
            if self._lifetime(need) != "singleton":
                return [key, *self._cause(need)]
        return [key]


def _chain(path: list[Key]) -> str:
    return " -> ".join(map(key_name, path))


def _without_none(annotation: object) -> object:
    """`X` for `X | None`. Any other annotation stays as it is."""
    others = [kind for kind in typing.get_args(annotation) if kind is not type(None)]
    if len(others) == 1 and annotation == typing.Optional[others[0]]:  # noqa: UP045
        return others[0]
    return annotation
