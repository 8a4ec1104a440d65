"""The home page and the settings."""

from django.urls import path

from frontend.views import (
    accounts,
    budgets,
    channels,
    home,
    installation,
    runbooks,
    signatures,
    workers,
)

urlpatterns = [
    path("settings/", accounts.account, name="settings"),
    path("settings/users/", accounts.user_list, name="users"),
    path("settings/users/<int:pk>/", accounts.edit_user, name="user"),
    path("settings/tokens/", accounts.token_list, name="tokens"),
    path("settings/tokens/<uuid:pk>/revoke/", accounts.revoke_token, name="token-revoke"),
    path("settings/audit-log/", accounts.access_log, name="access-log"),
    path("settings/budgets/", budgets.budget_list, name="budgets"),
    path("settings/budgets/<name>/", budgets.budget_list, name="fleet-budgets"),
    path("settings/budgets/<name>/set/", budgets.set_budget, name="budget-set"),
    path("settings/notifications/", channels.channel_list, name="channels"),
    path("settings/notifications/<uuid:pk>/", channels.edit_channel, name="channel-edit"),
    path("settings/notifications/<uuid:pk>/test/", channels.send_test, name="channel-test"),
    path(
        "settings/notifications/<uuid:pk>/delete/", channels.delete_channel, name="channel-delete"
    ),
    path("", home.home, name="home"),
    path("connect/", home.connect, name="connect"),
    path("installation/activate/", installation.activate_installation, name="activate"),
    path("settings/runbooks/", runbooks.runbook_list, name="runbooks"),
    path("settings/runbooks/<cause>/", runbooks.edit_runbook, name="runbook-edit"),
    path("settings/signatures/", signatures.signature_list, name="signatures"),
    path("settings/signatures/new/", signatures.new_signature, name="signature-new"),
    path("settings/signatures/new/<uuid:pk>/", signatures.new_signature, name="signature-from-log"),
    path("settings/signatures/try/", signatures.try_pattern, name="signature-try"),
    path("settings/signatures/<uuid:pk>/", signatures.edit_signature, name="signature-edit"),
    path(
        "settings/signatures/<uuid:pk>/delete/",
        signatures.delete_signature,
        name="signature-delete",
    ),
    path("settings/workers/", workers.worker_list, name="workers"),
]
