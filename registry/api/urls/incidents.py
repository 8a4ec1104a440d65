"""The routes of evidence, nodes, self-checks and spares."""

from django.urls import path

from registry.api import evidence, nodes, selfchecks, swaps

urlpatterns = [
    path("incidents/<uuid:id>/evidence/", evidence.EvidenceList.as_view()),
    path("incidents/<uuid:id>/files/", evidence.Uploads.as_view()),
    path("evidence/<uuid:id>/content/", evidence.Content.as_view()),
    path("nodes/<str:node>/", nodes.RemovableNode.as_view()),
    path("nodes/<str:node>/merge/", nodes.MergeInto.as_view()),
    path("nodes/<str:node>/swaps/", swaps.NodeSwaps.as_view()),
    path("nodes/<str:node>/selfchecks/", selfchecks.SelfChecks.as_view()),
    path("incidents/<uuid:id>/swaps/", swaps.Swaps.as_view()),
    path("fleets/<str:fleet>/spares/rotations/", swaps.Rotations.as_view()),
]
