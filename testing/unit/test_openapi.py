"""The API's description: it is valid, and it is all that is served."""

import json
import re

import pytest
import schemathesis

from spillway.http.app import ROUTES, make_app
from spillway.http.openapi import description_text
from spillway.http.routing import declared_routes


@pytest.fixture(scope="module")
def description():
    return json.loads(description_text())


def test_it_is_valid_openapi(description):
    schemathesis.openapi.from_dict(description).validate()
    for name in re.findall(r'"#/components/schemas/([^"]+)"', description_text()):
        assert name in description["components"]["schemas"]


def test_every_route_that_is_served_is_described(description):
    """A route is added with `spillway.http.routing.route`, and in no other way."""
    app = make_app(controller=None)
    assert [route for route in app.router.routes() if route not in app[ROUTES]] == []
    served = {(r.resource.canonical, r.method.lower()) for r in app[ROUTES] if r.method != "HEAD"}
    assert served == {
        (path, verb) for path, verbs in description["paths"].items() for verb in verbs
    }


def test_every_operation_has_a_name_of_its_own_and_describes_its_path(description):
    names = []
    for path, operations in description["paths"].items():
        for operation in operations.values():
            names.append(operation["operationId"])
            fields = {p["name"] for p in operation.get("parameters", []) if p["in"] == "path"}
            assert fields == set(re.findall(r"{(\w+)}", path))
    assert len(set(names)) == len(names)


def test_only_health_and_the_dashboards_files_need_no_token():
    public = {(route.method, route.path) for route in declared_routes() if route.roles is None}
    assert public == {("GET", path) for path in ("/", "/dashboard/{name}", "/healthz", "/readyz")}
