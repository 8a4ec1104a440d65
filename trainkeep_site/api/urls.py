"""Served under /api/v1/."""

from django.urls import path

from trainkeep_site.api import accounts, installation, schema

urlpatterns = [
    path("me/", accounts.Me.as_view()),
    path("tokens/", accounts.Tokens.as_view()),
    path("tokens/<uuid:id>/", accounts.OneToken.as_view()),
    path("users/", accounts.Users.as_view()),
    path("users/<str:username>/", accounts.OneUser.as_view()),
    path("audit-log/", accounts.AuditLog.as_view()),
    path("installation/", installation.InstallationState.as_view()),
    path("installation/activate/", installation.Activate.as_view()),
    path("schema/", schema.Schema.as_view(), name="api-schema"),
]
