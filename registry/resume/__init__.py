"""The resume point: the first safe checkpoint on a run's lineage."""

from registry.resume.choosing import resume_point

__all__ = ["resume_point"]
