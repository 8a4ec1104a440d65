"""The OpenAPI schema."""

import functools
from typing import Any

from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from trainkeep_site.core.api.base import ApiView


@functools.cache
def openapi_schema() -> dict[str, Any]:
    return SchemaGenerator().get_schema(request=None, public=True)


class Schema(ApiView):
    run_scoped = True

    @extend_schema(exclude=True)
    def get(self, request: Request) -> Response:
        return Response(openapi_schema())
