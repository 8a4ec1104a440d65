"""Model fields for free text. Whatever writes to one, no secret reaches the database."""

from typing import Any

from django.db import models

from trainkeep_site.core.masking.values import masked


class Masking(models.Field):
    def without_secrets(self, value: Any) -> Any:
        if hasattr(value, "resolve_expression"):
            return value
        result = masked(value, self.name)
        # The mask can be longer than the secret.
        return result[: self.max_length] if result is not value and self.max_length else result

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        """The record in memory is what the answer shows, so it is masked too."""
        value = self.without_secrets(super().pre_save(model_instance, add))
        setattr(model_instance, self.attname, value)
        return value

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        """`update()` does not call `pre_save`."""
        return super().get_db_prep_save(self.without_secrets(value), connection)

    def deconstruct(self) -> Any:
        """The column is an ordinary one, so migrations need not know of the masking."""
        name, _, args, kwargs = super().deconstruct()
        return name, f"django.db.models.{self.get_internal_type()}", args, kwargs


class MaskedCharField(Masking, models.CharField):
    pass


class MaskedTextField(Masking, models.TextField):
    pass


class MaskedJSONField(Masking, models.JSONField):
    pass
