"""The pages that import history."""

from django.urls import path

from frontend.views import imports

urlpatterns = [
    path("import/", imports.import_page, name="imports"),
    path("imports/", imports.import_list, name="import-list"),
    path("imports/<int:pk>/", imports.import_detail, name="import-detail"),
    path("imports/<int:pk>/undo/", imports.import_undo, name="import-undo"),
    path("import/<format>/", imports.import_page, name="import"),
]
