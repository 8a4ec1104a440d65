"""The application, for `trainkeep web` or any other WSGI server."""

import os

from django.core.wsgi import get_wsgi_application

from trainkeep_site.core.config import config
from trainkeep_site.http.bodies import limit_bodies

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "trainkeep_site.settings")
application = limit_bodies(get_wsgi_application())
config()  # A mistake in trainkeep.toml stops the server from starting.

# They import models, so they have to come after Django is set up.
from registry.telemetry.uptime import keep_uptime  # noqa: E402
from workers.runtime.publishing import Publisher  # noqa: E402

keep_uptime()
Publisher().listen()
