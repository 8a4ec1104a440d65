"""Django finds the models through these imports."""

from trainkeep_site.core.models import installation, job

__all__ = ["installation", "job"]
