"""Describes the API's routes and messages, from its OpenAPI description, and its metrics."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from prometheus_client import Counter, Histogram

from manual.markdown import anchor, code, one_line, paragraphs, table
from spillway.http.monitoring import GAUGES
from spillway.http.openapi import describe
from spillway.http.routing import declared_routes
from spillway.util import metrics as counters

Json = dict[str, Any]


@cache
def _description() -> Json:
    return describe(declared_routes())


def routes() -> str:
    operations = [
        (f"{method.upper()} {path}", operation)
        for path, methods in _description()["paths"].items()
        for method, operation in methods.items()
    ]
    index = [(f"[{code(name)}](#{anchor(name)})", each["summary"]) for name, each in operations]
    details = (part for name, each in operations for part in _route(name, each))
    return paragraphs(table(["Route", "Purpose"], index), *details)


def _route(name: str, operation: Json) -> Iterator[str]:
    yield f"### {name}"
    yield one_line(f"{operation['summary']} {operation.get('description', '')}")
    facts = {"Roles": ", ".join(map(code, operation.get("x-roles", []))) or "It needs no token"}
    if body := operation.get("requestBody"):
        facts["Body"] = _content(body)
    for side, messages in operation.get("x-messages", {}).items():
        facts[f"The {side} sends"] = _type(messages)
    for status, answer in operation["responses"].items():
        if status == "200":
            facts["Answer"] = _content(answer)
        elif "Refused" not in answer["description"] and "content" in answer:
            facts[f"Status {status}"] = f"The same answer, when {answer['description']}"
    yield "\n".join(f"- {label}: {fact}" for label, fact in facts.items())
    parameters = operation.get("parameters", [])
    schemas = {each["name"]: each["schema"] for each in parameters}
    yield _fields("Parameter", schemas, [each["name"] for each in parameters if each["required"]])


def _content(carrier: Json) -> str:
    kinds = carrier["content"].items()
    return ", ".join(_type(each["schema"]) if each else code(media) for media, each in kinds)


def messages() -> str:
    # A message that goes both ways has two schemas. The one for input sorts first, and is used.
    schemas: Json = {}
    for name, schema in sorted(_description()["components"]["schemas"].items()):
        if "properties" in schema:
            schemas.setdefault(_title(name), schema)
    return paragraphs(*(part for each in schemas.items() for part in _message(*each)))


def _title(schema_name: str) -> str:
    return schema_name.partition("-")[0]


def _message(title: str, schema: Json) -> Iterator[str]:
    yield f"### {title}"
    yield one_line(schema.get("description"))
    # Only a message that clients send forbids unknown fields. An answer always has every field.
    is_input = schema.get("additionalProperties") is False
    yield _fields("Field", schema["properties"], schema.get("required", []) if is_input else None)


def _fields(heading: str, schemas: Json, required: list[str] | None) -> str:
    def default(name: str) -> str:
        if required is None:
            return ""
        if name in required:
            return "required"
        value = schemas[name].get("default")
        return "" if value in (None, "") else code(json.dumps(value))

    rows = [(code(n), _type(s), default(n), s.get("description", "")) for n, s in schemas.items()]
    return table([heading, "Type", "Default", "Meaning"], rows)


def _type(schema: Json) -> str:
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        target = _description()["components"]["schemas"][name]
        return (
            f"[{_title(name)}](#{anchor(_title(name))})"
            if "properties" in target
            else _type(target)
        )
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(dict.fromkeys(map(_type, choices)))
    if "const" in schema or "enum" in schema:
        return ", ".join(
            code(json.dumps(each)) for each in schema.get("enum", [schema.get("const")])
        )
    if "items" in schema:
        return f"list of {_type(schema['items'])}"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"map of {_type(values)}"
    kind = str(schema.get("type", "any"))
    return f"{kind} up to {schema['maximum']:,.10g}" if schema.get("maximum", 1e9) < 1e9 else kind


def metrics() -> str:
    rows = [
        (f"spillway_{name}", "gauge", labels.split(), meaning)
        for name, (labels, meaning) in GAUGES.items()
    ]
    for each in vars(counters).values():
        if isinstance(each, Counter | Histogram):
            [family] = each.describe()
            name = family.name + ("_total" if family.type == "counter" else "")
            rows.append((name, family.type, list(each._labelnames), family.documentation))
    return table(
        ["Metric", "Type", "Labels", "Meaning"],
        ((code(n), kind, ", ".join(map(code, ls)), text) for n, kind, ls, text in sorted(rows)),
    )
