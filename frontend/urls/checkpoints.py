"""The pages of runs, checkpoints and their retention."""

from django.urls import path

from frontend.views import aliases, checkpoint_list, checkpoints, housekeeping, retention, runs

urlpatterns = [
    path("checkpoints/<uuid:pk>/accept/", checkpoints.accept_finding, name="finding-accept"),
    path(
        "accepted-findings/<int:pk>/withdraw/",
        checkpoints.withdraw_acceptance,
        name="finding-withdraw",
    ),
    path("checkpoints/", checkpoint_list.checkpoint_list, name="checkpoints"),
    path("checkpoints/storage/", housekeeping.storage, name="storage"),
    path("checkpoints/<uuid:pk>/alias/", aliases.point_at, name="alias-set"),
    path("aliases/<int:pk>/remove/", aliases.remove, name="alias-remove"),
    path("checkpoints/<uuid:pk>/", checkpoints.checkpoint_page, name="checkpoint"),
    path("checkpoints/<uuid:pk>/verify/", checkpoints.verify, name="checkpoint-verify"),
    path("checkpoints/<uuid:pk>/pin/", checkpoints.pin, name="checkpoint-pin"),
    path("checkpoints/<uuid:pk>/resume-here/", checkpoints.override, name="override"),
    path("checkpoints/<uuid:pk>/release/", retention.release, name="checkpoint-release"),
    path(
        "runs/<name>/retention/release-suspects/",
        retention.release_suspects,
        name="run-release-suspects",
    ),
    path("settings/retention/", retention.policy_list, name="retention"),
    path("runs/<name>/retention/", retention.retention_plan, name="run-retention"),
    path("runs/<name>/policy/", retention.edit_policy, name="run-policy"),
    path("runs/", runs.run_list, name="runs"),
    path("runs/<name>/", runs.run_page, name="run"),
    path("runs/<name>/aliases/", aliases.alias_list, name="run-aliases"),
    path("runs/<name>/aliases/new/", aliases.follow_metric, name="alias-rule"),
    path("runs/<name>/relocate/", housekeeping.relocate, name="run-relocate"),
    path("runs/<name>/archive/", housekeeping.set_archived, name="run-archive"),
    path("runs/<name>/delete/", housekeeping.delete, name="run-delete"),
    path("runs/<name>/clear-override/", runs.clear_override, name="override-clear"),
    path("loss-changes/<uuid:pk>/accept/", runs.accept_loss_change, name="loss-change-accept"),
]
