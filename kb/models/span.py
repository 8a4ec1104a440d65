from django.db import models

from kb.models.fleet import Fleet
from trainkeep_site.core.masking.fields import MaskedCharField


class ObservedSpan(models.Model):
    """A stretch of time for which one source has a record of all of a fleet's faults."""

    fleet = models.ForeignKey(Fleet, models.CASCADE, related_name="spans")
    # Names the source, such as `import:ID`, so that its spans can be withdrawn with it.
    source = models.CharField(max_length=100, db_index=True)
    # How people know the source, such as the name of a file.
    label = MaskedCharField(max_length=200, blank=True)
    since = models.DateTimeField()
    # Null while the source goes on. Otherwise a fault at this very instant is still inside.
    until = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["fleet", "source"], name="one_span_per_source")
        ]
