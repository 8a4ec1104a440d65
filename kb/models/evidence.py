import uuid

from django.db import models
from django.utils import timezone

from kb.models.incident import Incident
from trainkeep_site.core.masking.fields import MaskedCharField, MaskedJSONField


class Evidence(models.Model):
    """Something that bears on an incident. It can be removed, but never changed."""

    class Kind(models.TextChoices):
        LOG = "log"
        FILE = "file"
        LINK = "link"
        DRILL = "drill"
        CHECKPOINT = "checkpoint"

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    request_digest = models.CharField(max_length=32, blank=True)
    incident = models.ForeignKey(Incident, models.CASCADE, related_name="evidence")
    kind = models.CharField(max_length=10, choices=Kind.choices)
    title = MaskedCharField(max_length=500)
    # A log's masked excerpt, or what a drill or a checkpoint showed when it was attached.
    text = models.TextField(blank=True)
    # The number that the excerpt's first line had in the whole log.
    first_line = models.PositiveIntegerField(default=1)
    # If its middle is left out: how many of its lines come before its end, and the number that
    # the end's first line had in the whole log.
    gap = models.JSONField(null=True, blank=True)
    # The evidence lines, as [{line, text, file}].
    marks = MaskedJSONField(default=list, blank=True)
    url = models.TextField(blank=True)
    # The id of the drill or the checkpoint. Those belong to the registry, so this is no key.
    reference = models.UUIDField(null=True, blank=True)
    size = models.BigIntegerField(default=0)
    digest = models.CharField(max_length=80)
    author = models.CharField(max_length=200, blank=True)
    added_at = models.DateTimeField(default=timezone.now)

    class Meta:
        ordering = ["added_at"]

    def line_number(self, index: int) -> int:
        """The number in the whole log of the excerpt's line with this index, counted from 0."""
        before, first = self.gap if self.gap and index >= self.gap[0] else (0, self.first_line)
        return int(first + index - before)


class EvidenceFile(models.Model):
    """A file's bytes. In the database, they commit with their record and are in every backup."""

    evidence = models.OneToOneField(Evidence, models.CASCADE, primary_key=True, related_name="file")
    content = models.BinaryField()
    # What search reads of it, if it is text. Null until it is first indexed.
    searched_text = models.TextField(null=True, blank=True)
