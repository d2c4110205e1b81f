"""The OpenAPI document, generated from the same types that validate requests and encode responses."""

import inspect
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import msgspec

from toprank.rules.access import Permission
from toprank.server.http import ProblemDocument
from toprank.server.router import Route

_REF_TEMPLATE = "#/components/schemas/{name}"


def build_openapi_document(routes: Iterable[Route]) -> dict[str, Any]:
    routes = list(routes)
    route_types = (
        data_type
        for route in routes
        for data_type in (route.query_type, route.request_type, *route.response_types.values())
    )
    json_types = list(
        dict.fromkeys(
            [ProblemDocument, *(data_type for data_type in route_types if _is_json_type(data_type))]
        )
    )
    schemas, components = msgspec.json.schema_components(json_types, ref_template=_REF_TEMPLATE)
    schema_by_type = dict(zip(json_types, schemas, strict=True))
    query_schemas = {
        route.query_type: components[route.query_type.__name__] for route in routes if route.query_type
    }
    for query_type in query_schemas:
        del components[query_type.__name__]
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _build_operation(
            route, schema_by_type, query_schemas.get(route.query_type, {})
        )
    document: dict[str, Any] = _allow_numeric_decimals(
        {
            "openapi": "3.1.0",
            "info": {"title": "toprank", "version": version("toprank")},
            "paths": paths,
            "components": {
                "schemas": components,
                "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            },
        }
    )
    return document


def _build_operation(
    route: Route, schema_by_type: dict[Any, Any], query_schema: dict[str, Any]
) -> dict[str, Any]:
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in route.path_parameter_names
    ]
    parameters += [
        {"name": name, "in": "query", "required": name in query_schema["required"], "schema": schema}
        for name, schema in query_schema.get("properties", {}).items()
    ]
    responses: dict[str, Any] = {}
    for status, response_type in route.response_types.items():
        response = responses[str(status)] = {"description": "Success"}
        if isinstance(response_type, str):
            response["content"] = {media_type: {} for media_type in response_type.split(", ")}
        elif _is_json_type(response_type):
            response["content"] = {"application/json": {"schema": schema_by_type[response_type]}}
    problem_content = {"application/problem+json": {"schema": schema_by_type[ProblemDocument]}}
    operation = {
        "operationId": route.operation_id,
        "tags": [route.handler.__module__.partition(".routes.")[2] or "operations"],
        "summary": summary,
        "description": f"{description}\n\nRequires {route.permission.value}.".strip(),
        "parameters": parameters,
        "responses": {**responses, "default": {"description": "An error", "content": problem_content}},
        "security": {Permission.NONE: [], Permission.RANKS: [{"key": []}, {}]}.get(
            route.permission, [{"key": []}]
        ),
    }
    if route.request_type:
        content = {"application/json": {"schema": schema_by_type[route.request_type]}}
        operation["requestBody"] = {"required": route.is_body_required, "content": content}
    return operation


def _is_json_type(data_type: Any) -> bool:
    """False for a string, which lists media types, and for None, which means no body."""
    return data_type not in (None, type(None)) and not isinstance(data_type, str)


def _allow_numeric_decimals(value: Any) -> Any:
    """msgspec types a decimal as a string only, but scores are accepted, and always returned, as numbers."""
    if isinstance(value, list):
        return list(map(_allow_numeric_decimals, value))
    if not isinstance(value, dict):
        return value
    if value.get("format") == "decimal":
        return {**value, "type": ["number", "string"]}
    return {name: _allow_numeric_decimals(child) for name, child in value.items()}
