from django.contrib.auth.views import LogoutView
from django.urls import include, path

from trainkeep_site import probes
from trainkeep_site.accounts import oidc
from trainkeep_site.accounts.sign_in import SignIn
from trainkeep_site.api_docs import api_docs
from trainkeep_site.http import errors
from trainkeep_site.metrics import Metrics

urlpatterns = [
    path("api/v1/", include("registry.api.urls")),
    path("api/v1/", include("kb.api.urls")),
    path("api/v1/", include("trainkeep_site.api.urls")),
    path("api/docs/", api_docs, name="api-docs"),
    path("healthz", probes.healthz),
    path("readyz", probes.readyz),
    path("metrics", Metrics.as_view()),
    path("sign-in/", SignIn.as_view(), name="sign-in"),
    path("sign-in/oidc/", oidc.start, name="oidc-start"),
    path("sign-in/oidc/callback/", oidc.finish, name="oidc-finish"),
    path("sign-out/", LogoutView.as_view(), name="sign-out"),
    path("", include("frontend.urls")),
]

handler400 = errors.bad_request
handler404 = errors.not_found
handler500 = errors.server_error
