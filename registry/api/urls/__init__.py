"""The registry's routes, under /api/v1/."""

from registry.api.urls import checkpoints, drills, imports, incidents, jobs, loss, reliability

urlpatterns = [
    *checkpoints.urlpatterns,
    *drills.urlpatterns,
    *imports.urlpatterns,
    *incidents.urlpatterns,
    *jobs.urlpatterns,
    *loss.urlpatterns,
    *reliability.urlpatterns,
]
