"""Reading a page as a browser would."""

from html.parser import HTMLParser


class Document(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.tags = []
        # Each form's action and method, with the values that it would send.
        self.forms = []
        self._words = []
        self._form = self._open = None
        self.feed(response.content.decode())

    @property
    def text(self):
        return " ".join("".join(self._words).split())

    def form(self, field):
        """The values of the form that has this field."""
        return next(form["values"] for form in self.forms if field in form["values"])

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.append((tag, attrs))
        if tag == "form":
            self._form = {"method": "get", **attrs, "values": {}, "typed": []}
            self.forms.append(self._form)
        elif self._form:
            self._read_control(tag, attrs, self._form["values"])

    def _read_control(self, tag, attrs, values):
        name, kind = attrs.get("name"), attrs.get("type", tag)
        if tag == "option" and self._open:
            if "selected" in attrs or self._open[1] not in values:
                values[self._open[1]] = attrs["value"]
        elif tag in ("select", "textarea"):
            self._open = (tag, name)
        elif kind == "checkbox" and "checked" in attrs:
            values.setdefault(name, []).append(attrs.get("value", "on"))
        elif tag == "input" and name and kind not in ("checkbox", "file"):
            values[name] = attrs.get("value", "")
        if kind in ("text", "search", "textarea"):
            self._form["typed"].append(name)

    def handle_endtag(self, tag):
        if tag == "form":
            self._form = None
        elif tag in ("select", "textarea"):
            self._open = None

    def handle_data(self, data):
        self._words.append(data)
        if self._open and self._open[0] == "textarea":
            self._form["values"][self._open[1]] = data.removeprefix("\n")


def submit(client, url, field, /, **changes):
    """Open a page, change some fields of the form that has `field`, and send it."""
    form = next(one for one in Document(client.get(url)).forms if field in one["values"])
    return client.post(form.get("action", url), form["values"] | changes, follow=True)


def text_of(response):
    return Document(response).text
