"""Every page."""

from frontend.urls import checkpoints, drills, imports, incidents, loss, nodes, reliability, site

urlpatterns = [
    *checkpoints.urlpatterns,
    *drills.urlpatterns,
    *imports.urlpatterns,
    *incidents.urlpatterns,
    *loss.urlpatterns,
    *nodes.urlpatterns,
    *reliability.urlpatterns,
    *site.urlpatterns,
]
