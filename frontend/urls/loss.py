"""The button that accepts a change of a run's loss."""

from django.urls import path

from frontend.views import loss

urlpatterns = [
    path("loss-changes/<uuid:pk>/accept/", loss.accept_change, name="loss-change-accept"),
]
