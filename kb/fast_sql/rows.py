"""Model instances, and their values in the form that the ORM would store."""

import functools
import json
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from django.db import models
from django.db.models.base import ModelState

from kb.masking.fields import Masking

Row = TypeVar("Row", bound=models.Model)


def new(model: type[Row], **given: Any) -> Row:
    """What `model(**given)` gives, with no signal sent."""
    constant, made = _defaults(model)
    row = model.__new__(model)
    row._state = ModelState()
    related = row._state.fields_cache = {}
    values = vars(row)
    values.update(constant)
    for name, make in made:
        values[name] = None if name in given else make()
    for name, value in given.items():
        if name in values:
            values[name] = value
        else:
            values[f"{name}_id"], related[name] = value.pk, value
    return row


def stored_values(row: models.Model, vendor: str) -> list[Any]:
    """In the order of `stored_fields`."""
    values = vars(row)
    for field in _masking_fields(type(row)):
        field.pre_save(row, add=True)
    return [
        convert(value) if (value := values[name]) is not None and convert else value
        for name, convert in _converters(type(row), vendor)
    ]


def stored_fields(model: type[models.Model]) -> list[models.Field]:
    return [field for field in model._meta.concrete_fields if field is not model._meta.auto_field]


def stored(value: Any, vendor: str) -> Any:
    """A value to compare a column with."""
    if isinstance(value, uuid.UUID):
        return value.hex
    if isinstance(value, datetime) and vendor == "sqlite":
        return str(value.astimezone(UTC).replace(tzinfo=None))
    return value


@functools.cache
def _defaults(model: type[models.Model]) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    fields = model._meta.concrete_fields
    made = {f.attname: f.default for f in fields if f.has_default() and callable(f.default)}
    constant = {f.attname: f.get_default() for f in fields if f.attname not in made}
    return constant, list(made.items())


@functools.cache
def _masking_fields(model: type[models.Model]) -> list[Masking]:
    return [field for field in stored_fields(model) if isinstance(field, Masking)]


@functools.cache
def _converters(model: type[models.Model], vendor: str) -> list[tuple[str, Any]]:
    return [(field.attname, _converter(field, vendor)) for field in stored_fields(model)]


def _converter(field: models.Field, vendor: str) -> Callable[[Any], Any] | None:
    match field:
        case models.ForeignKey():
            return _converter(field.target_field, vendor)
        case models.JSONField():
            return json.dumps
        case models.UUIDField() | models.DateTimeField():
            return lambda value: stored(value, vendor)
        case models.CharField() if field.choices:
            return str  # The driver would store a choice by its name.
        case models.CharField() | models.TextField() | models.BooleanField():
            return None
        case models.IntegerField() | models.FloatField():
            return None
    raise TypeError(f"{field} is of a kind that only the ORM can store")
