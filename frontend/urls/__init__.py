"""Every page."""

from frontend.urls import checkpoints, drills, imports, incidents, nodes, reliability, site

urlpatterns = [
    *checkpoints.urlpatterns,
    *drills.urlpatterns,
    *imports.urlpatterns,
    *incidents.urlpatterns,
    *nodes.urlpatterns,
    *reliability.urlpatterns,
    *site.urlpatterns,
]
