"""How a typed time is read, shown under its field before the form is saved."""

from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.utils import timezone

from frontend import formats
from frontend.forms.fields import TypedTime, TypedUntil
from frontend.pages import page


@page()
def time_preview(request: HttpRequest) -> HttpResponseBase:
    field = TypedUntil() if "until" in request.GET else TypedTime()
    try:
        moment = field.clean(request.GET.get("text", ""))
    except ValidationError as error:
        return JsonResponse({"valid": False, "message": " ".join(error.messages)})
    if moment is None:
        return JsonResponse({"valid": True, "message": ""})
    written = f"{timezone.localtime(moment):%a %-d %b %Y, %H:%M:%S %Z}"
    return JsonResponse({"valid": True, "message": f"Read as {written} ({formats.age(moment)})"})
