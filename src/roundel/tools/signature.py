"""Reads a function's parameters as a JSON Schema and a validator, and finds those that the model must not set."""

import inspect
import typing
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NotRequired

from typing_extensions import TypedDict, is_typeddict

from roundel.content.caller import Caller
from roundel.errors import UsageError
from roundel.tools.annotations import UnknownNameError, fields_of, for_pydantic, is_subclass, resolve, unwrapped
from roundel.tools.callables import enclosing_class, layers_of, name_of, parameter_names, parameters_of
from roundel.tools.context import ToolContext
from roundel.tools.docstrings import describe
from roundel.tools.injection import Injected, Need, need_of
from roundel.tools.markers import marker_in

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# Linters move these imports under TYPE_CHECKING, since only annotations use them.
OWN_NAMES = {"Caller": Caller, "Injected": Injected, "ToolContext": ToolContext}
_LEFT_TO_THE_FUNCTION: Any = object()


class Signature(NamedTuple):
    """What a function takes.

    The model sets `arguments`. `contexts` get the `ToolContext`, and the host fills in `needs`. `receiver` is the
    `self` of a method that has no object yet. `can_bind` says whether the function is a method when found on a class.
    """

    description: str
    schema: dict[str, Any]
    adapter: "TypeAdapter[dict[str, Any]]"
    arguments: tuple[str, ...]
    contexts: tuple[str, ...]
    needs: tuple[Need, ...]
    by_position: tuple[Parameter, ...]
    receiver: str | None
    can_bind: bool


def read_signature(function: Callable[..., Any]) -> Signature:
    """Raises `UsageError` for a function that cannot be a tool."""
    name = name_of(function)
    layers = layers_of(function)
    _refuse_generator(name, layers)
    try:
        parameters = parameters_of(function).open
    except ValueError as error:
        raise UsageError(f"'{name}' does not say what it takes. Call it from a function of your own.") from error
    receiver = _receiver(layers, parameters)
    can_bind = receiver is not None or _may_be_method(layers, parameters)
    is_typed = any(parameter.annotation is not parameter.empty for parameter in parameters)
    if receiver:
        parameters = parameters[1:]
    resolved = list(_resolved(name, layers[-1], parameters))
    described = describe(function, {*parameter_names(function), *(parameter.name for parameter in resolved)})
    contexts = []
    needs = []
    visible = []
    for parameter in resolved:
        if is_subclass(unwrapped(parameter.annotation).kind, ToolContext):
            contexts.append(parameter.name)
            continue
        need = need_of(parameter)
        if need:
            needs.append(need)
            continue
        marker = marker_in(parameter)
        if marker:
            raise _marker_error(name, parameter, marker)
        if not _is_captured(parameter, is_typed) and not _is_skipped(name, parameter):
            visible.append(parameter)
    fields = {each.name: _field(each, described.parameters.get(each.name), layers[-1]) for each in visible}
    adapter, schema = _adapter_for_describable(name, fields, visible)
    return Signature(
        description=described.description,
        schema=schema,
        adapter=adapter,
        arguments=tuple(fields),
        contexts=tuple(contexts),
        needs=tuple(needs),
        by_position=tuple(parameter for parameter in resolved if parameter.kind is parameter.POSITIONAL_ONLY),
        receiver=receiver,
        can_bind=can_bind,
    )


def _refuse_generator(name: str, layers: list[Any]) -> None:
    """Raise for a generator. Only the outermost function counts, since a decorator may collect what one yields."""
    outermost = next(filter(inspect.isfunction, layers), None)
    if inspect.isgeneratorfunction(outermost) or inspect.isasyncgenfunction(outermost):
        raise UsageError(f"{name} is a generator. A tool returns once; use ctx.progress() on the way.")


def _may_be_method(layers: list[Any], parameters: list[Parameter]) -> bool:
    if not parameters or any(isinstance(layer, staticmethod) or inspect.ismethod(layer) for layer in layers):
        return False
    return enclosing_class(layers[-1]) is not None and parameters[0].annotation is Parameter.empty


def _receiver(layers: list[Any], parameters: list[Parameter]) -> str | None:
    if not parameters:
        return None
    first = parameters[0].name
    is_class_method = isinstance(layers[0], classmethod) or (first == "cls" and _may_be_method(layers, parameters))
    if first == "self" or is_class_method:
        return first
    return None


def _resolved(name: str, source: Any, parameters: list[Parameter]) -> Iterator[Parameter]:
    """The parameters with their annotations as types, and `**options: Unpack[Options]` spelt out."""
    for parameter in parameters:
        try:
            annotation = resolve(parameter.annotation, source, OWN_NAMES)
        except (NameError, AttributeError) as error:
            raise UnknownNameError(
                f"The parameter '{parameter.name}' of tool '{name}' cannot be described to a model: {error}. "
                "Define or import the type at the top level of the module, and not under TYPE_CHECKING."
            ) from error
        inner = typing.get_args(annotation)
        if parameter.kind is parameter.VAR_KEYWORD and inner and is_typeddict(inner[0]):
            yield from _unpacked(inner[0])
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise UsageError(
                f"Tool '{name}' has the parameter '{parameter}'. Tools take only named parameters. "
                "If it comes from a decorator, put @functools.wraps on that decorator's wrapper."
            )
        else:
            yield parameter.replace(annotation=annotation)


def _unpacked(options: Any) -> Iterator[Parameter]:
    for name, kind in fields_of(options).items():
        origin = typing.get_origin(kind)
        is_required = origin is typing.Required or (name in options.__required_keys__ and origin is not NotRequired)
        if origin in (typing.Required, NotRequired):
            [kind] = typing.get_args(kind)
        default = Parameter.empty if is_required else _LEFT_TO_THE_FUNCTION
        yield Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind, default=default)


def _marker_error(name: str, parameter: Parameter, marker: str) -> UsageError:
    return UsageError(
        f"The parameter '{parameter.name}' of tool '{name}' uses {marker}, which nothing fills in here. The model "
        "would choose its value, and could name another tenant. Give the tool a parameter of its own for it: "
        "`Injected[T]` for a service registered with @host.service, `Caller` for the user, or `ToolContext`."
    )


def _is_captured(parameter: Parameter, is_typed: bool) -> bool:
    """Whether a default only binds a value, as in `tenant=tenant`. The model must neither read nor replace that.

    Any default with no annotation counts, except plain data in a function that has no annotations at all.
    """
    from pydantic.fields import FieldInfo

    default = parameter.default
    if parameter.annotation is not parameter.empty or default is parameter.empty or isinstance(default, FieldInfo):
        return False
    return is_typed or not isinstance(default, str | int | float | None)


def _is_skipped(name: str, parameter: Parameter) -> bool:
    """Whether it is marked `SkipJsonSchema`. Left to pydantic, the model would not see it, but could still set it."""
    if not any(type(each).__name__ == "SkipJsonSchema" for each in unwrapped(parameter.annotation).metadata):
        return False
    if parameter.default is parameter.empty:
        raise _marker_error(name, parameter, "SkipJsonSchema")
    return True


def _field(parameter: Parameter, documented: str | None, source: Any) -> Any:
    """The parameter as the annotation of a `TypedDict`'s field, with its description and its default."""
    from pydantic import Field
    from pydantic.fields import FieldInfo

    kind = Any if parameter.annotation is parameter.empty else for_pydantic(parameter.annotation)
    default = parameter.default
    declared = list(unwrapped(kind).metadata)
    if isinstance(default, FieldInfo):
        declared.append(default)
    declared.append(getattr(source, "__pydantic_fields__", {}).get(parameter.name))
    description = next(filter(None, map(_description_in, declared)), documented)
    if description:
        kind = Annotated[kind, Field(description=description)]
    if default is parameter.empty:
        return kind
    # That is how the signature of a dataclass or a model shows a default_factory.
    if default is _LEFT_TO_THE_FUNCTION or type(default).__name__ == "_HAS_DEFAULT_FACTORY_CLASS":
        return NotRequired[kind]
    field = default if isinstance(default, FieldInfo) else Field(default)
    return Annotated[kind, field, []]  # unhashable, which keeps a captured default out of typing's own cache


def _description_in(metadata: Any) -> str | None:
    """From a plain string, `Field(description=...)`, `Doc(...)` or Typer's `Option(help=...)`."""
    candidates = [metadata, *(getattr(metadata, name, None) for name in ("description", "documentation", "help"))]
    return next((each for each in candidates if isinstance(each, str)), None)


def _adapter_for_describable(
    name: str, fields: dict[str, Any], parameters: list[Parameter]
) -> "tuple[TypeAdapter[dict[str, Any]], dict[str, Any]]":
    """The validator and the schema. A field that has no schema but has a default is removed from `fields`.

    An example is `client: Client = client`: no model could give that, and it has its value already.
    """
    from pydantic import PydanticUserError

    try:
        return _adapter(fields)
    except (NameError, PydanticUserError):
        pass
    for parameter in parameters:
        try:
            _adapter({parameter.name: fields[parameter.name]})
        except (NameError, PydanticUserError) as error:
            is_undefined = isinstance(error, NameError) or error.code == "class-not-fully-defined"
            if is_undefined or parameter.default is parameter.empty:
                error_type = UnknownNameError if is_undefined else UsageError
                raise error_type(
                    f"The parameter '{parameter.name}' of tool '{name}' cannot be described to a model. Use a type "
                    f"that pydantic knows, bind it with functools.partial, or make it Injected[...]. {error}"
                ) from error
            del fields[parameter.name]
    return _adapter(fields)


def _adapter(fields: dict[str, Any]) -> "tuple[TypeAdapter[dict[str, Any]], dict[str, Any]]":
    from pydantic import ConfigDict, TypeAdapter, with_config
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    arguments = with_config(ConfigDict(extra="forbid"))(TypedDict("Arguments", fields))  # type: ignore[operator]
    adapter = TypeAdapter(arguments)
    schema = adapter.json_schema(schema_generator=Generator)
    for titled in (schema, *schema["properties"].values()):
        titled.pop("title", None)
    return adapter, schema
