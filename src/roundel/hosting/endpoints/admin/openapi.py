"""The OpenAPI document, made from the table of routes and their handlers' types."""

import inspect
from collections.abc import Sequence
from types import NoneType
from typing import Any

from msgspec import json, structs

from roundel.hosting.endpoints.admin.operations import PARAMETER, Operation, Shape
from roundel.protocols.agui.messages import Json

_SCHEMAS = "#/components/schemas/"


class Error(Shape):
    """`code` is stable, and `id` finds the cause in the server's log."""

    code: str
    message: str
    id: str


class Refusal(Shape):
    error: Error


class _Schemas:
    """The JSON Schemas of types, and the named ones that they refer to."""

    def __init__(self) -> None:
        self.named: Json = {}

    def of(self, kind: Any) -> Json:
        [schema], named = json.schema_components([kind], ref_template=_SCHEMAS + "{name}")
        for name, definition in named.items():
            assert self.named.setdefault(name, definition) == definition, f"Two types are named {name}."
        return schema

    def content(self, kind: Any) -> Json:
        return {"application/json": {"schema": self.of(kind)}}


def document(operations: Sequence[Operation]) -> Json:
    """All but `servers`, which depends on the request."""
    schemas = _Schemas()
    paths: dict[str, Json] = {}
    for operation in operations:
        path = PARAMETER.sub(r"{\1}", operation.path)
        paths.setdefault(path, {})[operation.method.lower()] = _operation(operation, schemas)
    refusal = {
        "description": "A refusal, such as 403 without a scope, or 404 for what is unknown or another tenant's.",
        "content": schemas.content(Refusal),
    }
    bearer = {"type": "http", "scheme": "bearer", "description": "Or whatever else the host's `auth` takes."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Roundel admin API", "version": "1"},
        "paths": paths,
        "components": {
            "schemas": schemas.named,
            "responses": {"Refusal": refusal},
            "securitySchemes": {"bearer": bearer},
        },
    }


def _operation(operation: Operation, schemas: _Schemas) -> Json:
    summary, _, description = (inspect.getdoc(operation.handle) or "").partition("\n\n")
    types = operation.types
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in operation.parameters
    ]
    if "query" in types:
        parameters += _query_parameters(types["query"])
    written: Json = {
        "operationId": operation.handle.__name__,
        "summary": summary,
        "description": description,
        "security": [{"bearer": list(operation.scopes)}],
        "parameters": parameters,
        "responses": _success(operation, schemas) | {"default": {"$ref": "#/components/responses/Refusal"}},
    }
    if "body" in types:
        written["requestBody"] = {"required": True, "content": schemas.content(types["body"])}
    return written


def _query_parameters(query: Any) -> list[Json]:
    parameters = []
    for field in structs.fields(query):
        schema = json.schema(field.type)
        if field.default is None:  # a query has no null
            [schema] = [each for each in schema["anyOf"] if each != {"type": "null"}]
        elif not field.required:
            schema["default"] = field.default
        parameters.append({"name": field.encode_name, "in": "query", "required": field.required, "schema": schema})
    return parameters


def _success(operation: Operation, schemas: _Schemas) -> Json:
    if operation.media_type:
        return {"200": {"description": "OK", "content": {operation.media_type: {}}}}
    if operation.types["return"] is NoneType:
        return {"204": {"description": "Done"}}
    return {"200": {"description": "OK", "content": schemas.content(operation.types["return"])}}
