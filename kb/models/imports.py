"""The record of each import, and how its rows stay hidden until all of them are stored."""

from typing import TypeVar

from django.db import models
from django.utils import timezone

from trainkeep_site.core.masking.fields import MaskedCharField, MaskedJSONField

Row = TypeVar("Row", bound=models.Model)


class Import(models.Model):
    """One reading of one file."""

    class State(models.TextChoices):
        QUEUED = "queued"
        # Its rows are being read, and written hidden.
        RUNNING = "running"
        # It can no longer fail: its rows are visible, and what follows from them is being done.
        FINISHING = "finishing"
        DONE = "done"
        PREVIEWED = "previewed"
        # All that the file says was already on record.
        UNCHANGED = "unchanged"
        FAILED = "failed"
        UNDOING = "undoing"
        UNDONE = "undone"
        REPLACED = "replaced"

    UNFINISHED = (State.QUEUED, State.RUNNING, State.FINISHING, State.UNDOING)

    format = models.CharField(max_length=20)
    file_name = MaskedCharField(max_length=200, blank=True)
    digest = models.CharField(max_length=64, db_index=True)
    options = MaskedJSONField(default=dict)
    preview = models.BooleanField(default=False)
    state = models.CharField(max_length=10, choices=State.choices, db_index=True)
    progress = models.FloatField(default=0)
    outcome = MaskedJSONField(null=True)
    # Why it failed: messages by option, or under `file`.
    errors = MaskedJSONField(default=dict)
    # What it set besides rows, with the values from before, so that it can be undone.
    effects = models.JSONField(default=dict)
    replaces = models.ForeignKey("self", models.SET_NULL, null=True, related_name="replacements")
    # The imports that had already stored some of this file's rows.
    builds_on = models.ManyToManyField("self", symmetrical=False, related_name="built_on_by")
    created_at = models.DateTimeField(default=timezone.now)
    created_by = models.CharField(max_length=200, blank=True)
    finished_at = models.DateTimeField(null=True)
    undone_at = models.DateTimeField(null=True)
    undone_by = models.CharField(max_length=200, blank=True)

    def __str__(self) -> str:
        return f"import {self.pk}" + (f" ({self.file_name})" if self.file_name else "")

    @property
    def is_unfinished(self) -> bool:
        return self.state in self.UNFINISHED


class ImportUpload(models.Model):
    """An encrypted part of a file that waits for a worker. It is deleted when the import ends."""

    source = models.ForeignKey(Import, models.CASCADE, related_name="upload")
    content = models.BinaryField()


class ImportBatch(models.Model):
    """The rows that an import wrote in one short transaction.

    Changing `hidden` on an import's batches shows or withdraws any number of rows at once.
    """

    source = models.ForeignKey(Import, models.PROTECT, related_name="batches")
    hidden = models.BooleanField(default=True, db_index=True)
    # The ids of the fleets, nodes and runs that were made for these rows, by the model's name.
    made = models.JSONField(default=dict)


class ImportCorrection(models.Model):
    """What an import changes in an incident that was already on record."""

    source = models.ForeignKey(Import, models.CASCADE, related_name="corrections")
    incident = models.ForeignKey("kb.Incident", models.CASCADE, related_name="+")
    # {field: [old, new]}
    changes = models.JSONField()
    applied = models.BooleanField(default=False)

    class Meta:
        indexes = [models.Index(fields=["source", "applied", "id"], name="correction_next")]


class WithoutHidden(models.Manager[Row]):
    """Leaves out the rows of an import that is not yet stored whole, or is being removed."""

    batch = "import_batch"

    def get_queryset(self) -> models.QuerySet[Row]:
        return super().get_queryset().exclude(**{f"{self.batch}__in": _HIDDEN})


class WithoutHiddenIncidents(WithoutHidden[Row]):
    batch = "incident__import_batch"


_HIDDEN = ImportBatch.objects.filter(hidden=True).values("id")
