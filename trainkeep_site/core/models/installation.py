from django.db import models


class Installation(models.Model):
    """The one row that tells the original database from a restored or copied one."""

    # Where the database lay when it was created or last activated.
    database_location = models.TextField(blank=True)
    # Set by a restore, and cleared by the activation that follows it.
    restored_at = models.DateTimeField(null=True)

    class Meta:
        db_table = "kb_installation"
