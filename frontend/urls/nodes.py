"""The pages of nodes and spares."""

from django.urls import path

from frontend.views import nodes, spares

urlpatterns = [
    path("nodes/", nodes.node_list, name="nodes"),
    path("nodes/<name>/", nodes.node_page, name="node"),
    path("nodes/<name>/state/", nodes.change_state, name="node-state"),
    path("nodes/<name>/check/", nodes.record_check, name="node-check"),
    path("nodes/<name>/swap/", spares.swap_out, name="node-swap"),
    path("nodes/<name>/merge/", nodes.merge, name="node-merge"),
    path("nodes/<name>/remove/", nodes.remove, name="node-remove"),
    path("place-nodes/", nodes.place, name="node-place"),
    path("nodes/<name>/evidence.zip", nodes.download_pack, name="node-pack"),
    path("fleets/<name>/spares/", spares.spares_page, name="fleet-spares"),
    path("fleets/<name>/spares/reserve/", spares.reserve, name="spare-reserve"),
    path("fleets/<name>/spares/rotate/", spares.rotate, name="spare-rotate"),
    path("incidents/<uuid:pk>/swap/", spares.swap_in, name="spare-swap"),
]
