from django.http import HttpRequest

from frontend.pages import actor, button
from registry.activation import activate


@button("admin")
def activate_installation(request: HttpRequest) -> str:
    return str(activate(actor=actor(request)))
