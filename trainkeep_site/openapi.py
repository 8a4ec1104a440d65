"""What the schema says of every route: how to authenticate, the role needed and the errors."""

import re
from typing import Any

from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema

from trainkeep_site.accounts.authentication import needed_role
from trainkeep_site.http.errors import CODES

_ERRORS = {
    400: "The request is malformed; `fields` says where. Nothing was stored.",
    401: "The token is missing, unknown, expired or revoked.",
    403: "The role is too low, or the token is limited to other runs.",
    404: "There is no such record.",
    429: "Too many requests; see Retry-After.",
    503: "The database is unavailable, and nothing was stored; try again.",
}
_WRITE_ERRORS = {
    409: "The request contradicts what is stored.",
    413: "The body is too large.",
    415: "The body is of another type than this route takes.",
}
_MASKED_HEADER = {
    "description": "The fields in which a secret was masked, if any. Also `masked` in the body.",
    "schema": {"type": "string"},
}
ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["code", "message", "fields"],
            "properties": {
                "code": {"type": "string", "description": ", ".join(CODES.values())},
                "message": {"type": "string"},
                "fields": {
                    "type": "object",
                    "additionalProperties": {"type": "array", "items": {"type": "string"}},
                },
            },
        }
    },
}


class BearerScheme(OpenApiAuthenticationExtension):
    target_class = "trainkeep_site.accounts.authentication.BearerToken"
    name = "token"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


class RouteSchema(AutoSchema):
    def get_operation(self, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
        operation = super().get_operation(*args, **kwargs)
        if operation is None:
            return None
        role = needed_role(self.view, self.method)
        operation["x-role"] = role
        operation["description"] = f"{operation.get('description', '')}\n\nRole: {role}.".strip()
        content = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
        errors = _ERRORS if self.method == "GET" else _ERRORS | _WRITE_ERRORS
        for status, meaning in sorted(errors.items()):
            operation["responses"].setdefault(
                str(status), {"description": meaning, "content": content}
            )
        for status, answer in operation["responses"].items():
            if self.method != "GET" and status.startswith("2"):
                answer.setdefault("headers", {})["Trainkeep-Masked"] = _MASKED_HEADER
        return operation

    def get_serializer_name(self, serializer: Any, direction: Any) -> str:
        """Generated clients know `IncidentSerializer` as `IncidentShape`."""
        return re.sub(r"Serializer$", "Shape", type(serializer).__name__)

    def get_operation_id(self) -> str:
        """From the method and the whole path, so that no two routes can share one."""
        route = re.sub(r"\{(\w+)\}", r"by_\1", self.path.removeprefix("/api/v1/"))
        return "_".join([self.method.lower(), *re.findall(r"\w+", route)])


def add_error_schema(result: dict[str, Any], **context: Any) -> dict[str, Any]:
    result["components"]["schemas"]["Error"] = ERROR_SCHEMA
    return result
