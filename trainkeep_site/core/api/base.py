"""What every route shares: roles, run-limited tokens and paging."""

import functools
from contextlib import ExitStack
from typing import Any, TypeVar
from urllib.parse import urlsplit

from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet
from rest_framework import serializers
from rest_framework.exceptions import NotFound, PermissionDenied
from rest_framework.generics import GenericAPIView
from rest_framework.pagination import CursorPagination
from rest_framework.response import Response

from trainkeep_site.core import authority
from trainkeep_site.core.address import public_link
from trainkeep_site.core.commits import noting_commits
from trainkeep_site.core.masking.notice import collect_masked

Row = TypeVar("Row", bound=Model)


class CursorPages(CursorPagination):
    """Pages as `{results, next}`, in the order of the view's `ordering`."""

    page_size = 100
    page_size_query_param = "limit"
    max_page_size = 1000

    def paginate_queryset(self, queryset: Any, request: Any, view: Any = None) -> list[Any] | None:
        try:
            return super().paginate_queryset(queryset, request, view)
        except (NotFound, ValidationError, ValueError, OverflowError) as error:
            if self.cursor_query_param not in request.query_params:
                raise
            raise ValidationError({"cursor": "This cursor did not come from this list."}) from error

    def get_next_link(self) -> str | None:
        link = super().get_next_link()
        return link and public_link(urlsplit(link)._replace(scheme="", netloc="").geturl())

    def get_ordering(self, request: Any, queryset: Any, view: Any) -> tuple[str, ...]:
        return tuple(view.ordering)

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": data, "next": self.get_next_link()})

    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        return {
            "type": "object",
            "required": ["results", "next"],
            "properties": {"results": schema, "next": {"type": "string", "nullable": True}},
        }


class ApiView(GenericAPIView):
    """The base of every route. The site's permission class enforces the three settings below."""

    read_role = "viewer"
    write_role = "oncall"
    # Whether the view narrows itself for a token that is limited to some runs, with
    # `require_run` and `visible`. Where it does not, such a token is refused.
    run_scoped = False

    pagination_class = CursorPages
    ordering: tuple[str, ...] = ("-pk",)

    def dispatch(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        with collect_masked() as masked, ExitStack() as self._until_answered:
            response = super().dispatch(request, *args, **kwargs)
        if masked and request.method != "GET" and response.status_code < 400:
            _tell_of_masking(response, sorted(masked))
        return response

    def initial(self, request: Any, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if request.user.is_authenticated:
            self._until_answered.enter_context(authority.acting_as(request.user.authority))
            self._until_answered.enter_context(noting_commits(request))

    @property
    def actor(self) -> str:
        return str(self.request.user.get_username())

    def body(
        self, serializer: type[serializers.Serializer], partial: bool = False
    ) -> dict[str, Any]:
        """The validated request body."""
        if self.request.data is None:
            raise serializers.ValidationError({"non_field_errors": ["Expected a JSON object."]})
        return dict(_validator(serializer, partial).run_validation(self.request.data))

    def query(self, serializer: type[serializers.Serializer]) -> dict[str, Any]:
        """The validated query string. A parameter that is absent is absent from the result."""
        given = self.request.query_params.dict()
        given.pop("cursor", None)
        given.pop("limit", None)
        return dict(_validator(serializer, False).run_validation(given))

    def page(self, rows: QuerySet[Any], serializer: type[serializers.Serializer]) -> Response:
        return self.get_paginated_response(serializer(self.paginate_queryset(rows), many=True).data)

    def require_run(self, name: str | None) -> None:
        allowed = getattr(self.request.user, "allowed_runs", None)
        if allowed is not None and name not in allowed:
            raise PermissionDenied(f"This token is limited to: {', '.join(sorted(allowed))}.")

    def visible(self, rows: QuerySet[Row], run_name: str = "run__name") -> QuerySet[Row]:
        allowed = getattr(self.request.user, "allowed_runs", None)
        return rows if allowed is None else rows.filter(**{f"{run_name}__in": allowed})


def _tell_of_masking(response: Any, fields: list[str]) -> None:
    response["Trainkeep-Masked"] = ", ".join(fields)
    if isinstance(getattr(response, "data", None), dict):
        response.data = {**response.data, "masked": fields}


@functools.cache
def _validator(serializer: type[serializers.Serializer], partial: bool) -> serializers.Serializer:
    """Made once: building a serializer's fields takes longer than checking a body with them."""
    return serializer(partial=partial)


class AdminView(ApiView):
    read_role = write_role = "admin"
