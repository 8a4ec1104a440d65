"""The routes of a run's loss and its divergences."""

from django.urls import path

from registry.api import loss

urlpatterns = [
    path("runs/<str:run>/loss/", loss.Loss.as_view()),
    path("runs/<str:run>/loss-changes/", loss.LossChanges.as_view()),
    path("runs/<str:run>/loss-changes/<uuid:id>/end/", loss.EndLossChange.as_view()),
    path("runs/<str:run>/loss-changes/<uuid:id>/accept/", loss.AcceptLossChange.as_view()),
]
