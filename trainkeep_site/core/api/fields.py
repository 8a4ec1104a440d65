"""Request fields that refuse values that a database or a later calculation cannot handle."""

import json
import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from trainkeep_site.core.names import MAX_NAME_LENGTH, MAX_NODES
from trainkeep_site.core.text import MAX_TEXT_LENGTH

MAX_STEP = 2**53
_ZONE_AFTER_SPACE = re.compile(r"(:\d\d(?:\.\d{1,9})?) (\d\d(?::?\d\d)?)$")


class Body(serializers.Serializer):
    """A request body. An unknown field is refused, since a misspelt one would be lost unseen."""

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, Mapping) and (unknown := data.keys() - self.fields.keys()):
            known = ", ".join(self.fields) or "none"
            raise serializers.ValidationError(
                {
                    ascii(name)[1:-1][:80]: [f"Unknown field. The fields are: {known}."]
                    for name in sorted(unknown)[:20]
                }
            )
        return super().to_internal_value(data)


class Time(serializers.DateTimeField):
    """ISO 8601, in UTC unless it names a zone."""

    def to_internal_value(self, value: Any) -> Any:
        # A plus that was not escaped in a query string arrives as a space.
        return super().to_internal_value(
            _ZONE_AFTER_SPACE.sub(r"\1+\2", value) if isinstance(value, str) else value
        )

    def enforce_timezone(self, value: datetime) -> datetime:
        if not 1971 <= value.year <= 2200:
            raise serializers.ValidationError("The year must lie between 1971 and 2200.")
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


class Until(Time):
    """The end of a span. A date alone includes its day."""

    def to_internal_value(self, value: Any) -> Any:
        is_day = isinstance(value, str) and re.fullmatch(r"\d{4}-?\d\d?-?\d\d?", value)
        return super().to_internal_value(value) + timedelta(days=1 if is_day else 0)


class Number(serializers.FloatField):
    """A finite number."""

    def to_internal_value(self, data: Any) -> float:
        if isinstance(data, bool) or not math.isfinite(value := super().to_internal_value(data)):
            self.fail("invalid")
        return value


class Step(serializers.IntegerField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(min_value=0, max_value=MAX_STEP, **kwargs)


class Id(serializers.UUIDField):
    """A UUID as text. DRF's own field would take a number too."""

    def to_internal_value(self, data: Any) -> Any:
        if not isinstance(data, str):
            self.fail("invalid", value=data)
        return super().to_internal_value(data)


class Name(serializers.CharField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_length=MAX_NAME_LENGTH, **kwargs)


@extend_schema_field({"type": "array", "items": {"type": "string"}, "maxItems": MAX_NODES})
class Hosts(serializers.Field):
    """Node names or host lists, for `kb.fleet.inventory.node_names`. One string is taken too."""

    def to_internal_value(self, data: Any) -> list[str]:
        hosts = [data] if isinstance(data, str) else data
        if not isinstance(hosts, list) or not all(isinstance(host, str) for host in hosts):
            raise serializers.ValidationError("Expected a list of node names.")
        if len(hosts) > MAX_NODES:
            raise serializers.ValidationError(f"At most {MAX_NODES:,} nodes can be named at once.")
        return hosts

    def to_representation(self, value: list[str]) -> list[str]:
        return value


@extend_schema_field({"type": "object", "additionalProperties": True})
class Document(serializers.Field):
    """A free JSON object of bounded size, which both databases can store."""

    def __init__(self, max_bytes: int = 65_536, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_bytes = max_bytes

    def to_internal_value(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise serializers.ValidationError("Expected an object.")
        try:
            encoded = json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise serializers.ValidationError(f"Cannot be stored as JSON: {error}.") from error
        if b"\\u0000" in encoded.replace(b"\\\\", b""):
            raise serializers.ValidationError("Null characters are not allowed.")
        if len(encoded) > self.max_bytes:
            raise serializers.ValidationError(f"At most {self.max_bytes:,} bytes of JSON.")
        return data

    def to_representation(self, value: dict[str, Any]) -> dict[str, Any]:
        return value


class Text(serializers.CharField):
    def __init__(self, **kwargs: Any) -> None:
        usual: dict[str, Any] = {
            "required": False,
            "allow_blank": True,
            "max_length": MAX_TEXT_LENGTH,
        }
        super().__init__(**usual | kwargs)


@extend_schema_field({"type": "string"})
class LogText(serializers.Field):
    """A log as it was printed, null characters and all."""

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            raise serializers.ValidationError("Expected the log as a string.")
        return data.encode(errors="replace").decode()

    def to_representation(self, value: str) -> str:
        return value
