"""Where notifications go."""

import uuid
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.forms.channels import ChannelForm, NewChannelForm
from frontend.pages import actor, button, form_page, posted, run_form
from frontend.paging import paginate
from frontend.sending import shown_once
from kb.models.notification import Channel, Delivery
from kb.notifications import channels


@form_page("admin")
def channel_list(request: HttpRequest) -> HttpResponseBase:
    def save(values: dict[str, Any]) -> HttpResponseBase | None:
        channel, _ = channels.create_channel(actor=actor(request), **values)
        context = {"title": "Notifications", "channel": channel}
        return (
            shown_once(render(request, "frontend/settings/new_channel.html", context))
            if channel.secret
            else None
        )

    return run_form(
        request,
        NewChannelForm(**posted(request)),
        save,
        title="Notifications",
        back=request.path,
        submit="Add",
        template="frontend/settings/channels.html",
        page=paginate(request, Channel.objects.order_by("name")),
        deliveries=Delivery.objects.select_related("channel", "notification").order_by("-id")[:15],
    )


@form_page("admin")
def edit_channel(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    channel = get_object_or_404(Channel, pk=pk)
    # The target is left out: a webhook's URL is a secret.
    initial = {name: getattr(channel, name) for name in ChannelForm.base_fields.keys() - {"target"}}

    def save(values: dict[str, Any]) -> None:
        values["target"] = values["target"] or channel.target
        channels.update_channel(channel, **values)

    return run_form(
        request,
        ChannelForm(**posted(request), initial=initial),
        save,
        title=channel.name,
        intro=channels.describe(channel),
        parent="Notifications",
        back=reverse("channels"),
    )


@button("admin")
def send_test(request: HttpRequest, pk: uuid.UUID) -> str:
    channels.send_test(get_object_or_404(Channel, pk=pk), actor=actor(request))
    return "A test is on its way. Its outcome will show under the latest deliveries."


@button("admin")
def delete_channel(request: HttpRequest, pk: uuid.UUID) -> str:
    get_object_or_404(Channel, pk=pk).delete()
    return "The channel is deleted."
