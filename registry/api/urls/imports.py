"""The routes that import and export history."""

from django.urls import path

from registry.api import imports

urlpatterns = [
    path("imports/", imports.Imports.as_view()),
    path("imports/<int:pk>/", imports.ImportDetail.as_view()),
    path("imports/<int:pk>/undo/", imports.ImportUndo.as_view()),
    path("imports/<str:kind>/", imports.Import.as_view()),
    path("exports/<str:kind>/", imports.Export.as_view()),
]
