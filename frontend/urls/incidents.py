"""The pages of incidents and their evidence."""

from django.urls import path

from frontend.views import desk, evidence, incident_entry, incidents, merging, time_preview

urlpatterns = [
    path("incidents/<uuid:pk>/evidence/", evidence.add_evidence, name="evidence-new"),
    path("incidents/evidence/<uuid:pk>/", evidence.log_page, name="evidence"),
    path("incidents/evidence/<uuid:pk>/download/", evidence.download, name="evidence-download"),
    path("incidents/new/", incident_entry.new_incident, name="incident-new"),
    path("incidents/new/suggestions/", incident_entry.suggestions, name="incident-suggestions"),
    path("incidents/<uuid:pk>/edit/", incident_entry.edit_incident, name="incident-edit"),
    path("incidents/", incidents.incident_list, name="incidents"),
    path("incidents/export.<suffix>", incidents.export, name="incident-export"),
    path("incidents/<uuid:pk>/", incidents.incident_page, name="incident"),
    path("incidents/<uuid:pk>/postmortem.md", incidents.download_postmortem, name="postmortem"),
    path("incidents/<uuid:pk>/stamp/", incidents.stamp, name="incident-stamp"),
    path("incidents/<uuid:pk>/restore/", incidents.restore, name="incident-restore"),
    path("incidents/<uuid:pk>/clear-node/", incidents.clear_node, name="incident-clear-node"),
    path("incidents/<uuid:pk>/confirm-taint/", incidents.confirm_taint, name="taint-confirm"),
    path("incidents/<uuid:pk>/confirm/", incidents.confirm, name="incident-confirm"),
    path("incidents/<uuid:pk>/comment/", incidents.comment, name="incident-comment"),
    path("incidents/<uuid:pk>/dismiss/", incidents.dismiss, name="incident-dismiss"),
    path("incidents/<uuid:pk>/merge/", merging.merge, name="incident-merge"),
    path("incidents/<uuid:pk>/unmerge/", merging.unmerge, name="incident-unmerge"),
    path("incidents/<uuid:pk>/split/", merging.split, name="incident-split"),
    path("incidents/<uuid:pk>/acknowledge/", desk.acknowledge, name="incident-acknowledge"),
    path("incidents/<uuid:pk>/owner/", desk.assign, name="incident-owner"),
    path("incidents/comments/<uuid:pk>/remove/", desk.remove_comment, name="comment-remove"),
    path("incidents/evidence/<uuid:pk>/remove/", desk.remove_evidence, name="evidence-remove"),
    path("time-preview/", time_preview.time_preview, name="time-preview"),
]
