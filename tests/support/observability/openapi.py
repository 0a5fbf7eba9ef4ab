"""Calls a gateway, and holds each request and answer against the description that it serves."""

import json
from urllib.parse import quote

from jsonschema import Draft202012Validator


def closed(schema):
    """With no fields but those described, so that a new one cannot go without a description."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    extra = {"additionalProperties": False} if schema.get("type") == "object" else {}
    return extra | {key: closed(value) for key, value in schema.items()}


class Described:
    def __init__(self, fleet, headers=None):
        self._fleet, self._headers = fleet, headers or {}
        self.document = fleet.request("GET", "/openapi.json", headers=headers).json
        self._components = closed(self.document["components"])

    def operations(self):
        return [(method, path, one) for path, item in self.document["paths"].items() for method, one in item.items()]

    def call(self, method, path, body=None, headers=None, **names):
        """`path` is as it is described, and `names` fill it in."""
        operation = self.document["paths"][path][method]
        filled = path.format(**{name: quote(str(value)) for name, value in names.items()})
        response = self._fleet.request(method.upper(), filled, body, self._headers if headers is None else headers)
        if response.status == 200 and isinstance(body, dict):
            self._validate(body, operation["requestBody"]["content"]["application/json"])
        responses = operation["responses"]
        assert response.status not in (401, 403) or str(response.status) in responses
        self._check(response, responses.get(str(response.status), responses["default"])["content"])
        return response

    def _check(self, response, content):
        if not content:
            assert not response.content
            return
        media_type = response.headers.get_content_type()
        described = content[media_type]
        if media_type == "application/json":
            self._validate(response.json, described)
        elif media_type == "text/event-stream":
            for event in response.content.decode().split("\n\n")[:-1]:
                data = event.partition("data: ")[2]
                self._validate(data if data == "[DONE]" else json.loads(data), described)

    def _validate(self, value, described):
        Draft202012Validator({**closed(described["schema"]), "components": self._components}).validate(value)
