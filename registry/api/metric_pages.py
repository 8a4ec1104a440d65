"""Pages of checkpoints that are sorted by a metric.

DRF's cursor holds one field and an offset of at most 1,000, so it loops on a long run of ties.
"""

import math
import uuid
from dataclasses import replace

from django.core.exceptions import ValidationError
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from registry.api.checkpoint_serializers import CheckpointSerializer
from registry.checkpoints.listing import Position, SortedByMetric
from trainkeep_site.core.address import public_link
from trainkeep_site.core.api.base import CursorPages
from trainkeep_site.core.api.fields import MAX_STEP


def sorted_page(request: Request, listed: SortedByMetric) -> Response:
    size = CursorPages().get_page_size(request) or CursorPages.page_size
    if cursor := request.query_params.get("cursor"):
        listed = replace(listed, after=_position(cursor))
    rows, link = listed[: size + 1], None
    if len(rows) > size:
        cursor = "_".join(map(str, listed.position_of(rows[size - 1])))
        link = replace_query_param(public_link(request.get_full_path()), "cursor", cursor)
    return Response({"results": CheckpointSerializer(rows[:size], many=True).data, "next": link})


def _position(cursor: str) -> Position:
    try:
        value, step, key = cursor.split("_")
        position = Position(None if value == "None" else float(value), int(step), uuid.UUID(key))
        if math.isfinite(position.value or 0) and 0 <= position.step <= MAX_STEP:
            return position
    except ValueError:
        pass
    raise ValidationError({"cursor": "This cursor did not come from this list."})
