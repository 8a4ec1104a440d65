"""The load drill's child process."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.conf import settings

from registry.verification.limits import limiter_for
from trainkeep.drill.mode import write_json
from trainkeep.manifest import FileRecord
from trainkeep.storage import stores
from trainkeep_site.core.config import config
from workers.drills import devices
from workers.drills.process import Ending, run_child
from workers.drills.recipes import inherited_environment
from workers.drills.scratch import Scratch


def run_loader(
    uri: str,
    expected: list[FileRecord],
    *,
    scratch: Scratch,
    held: list[devices.Device],
    progress: Callable[[float | None], None],
) -> tuple[Ending, dict[str, Any] | None]:
    """Returns how the child ended, and what `trainkeep.drill.load` found, if it got that far."""
    request, result, share = (scratch.path / name for name in ("request", "result", "progress"))
    limiter = limiter_for(uri)
    write_json(
        request,
        {
            "uri": uri,
            "roots": list(settings.STORAGE_ROOTS),
            "files": [record.to_dict() for record in expected],
            "bytes_per_second": limiter.bytes_per_second if limiter else None,
            "device": devices.child_device(held),
        },
    )

    def keep_going() -> None:
        fraction = None
        with suppress(OSError, ValueError):
            fraction = float(share.read_text())
        progress(fraction)

    ending = run_child(
        [sys.executable, "-m", "trainkeep.drill.load", str(request), str(result), str(share)],
        scratch=scratch,
        directory=scratch.path,
        # Unlike a recipe this is our own code, and it reads the storage itself.
        environment={
            **inherited_environment("AWS_*", "*_PROXY", "*_proxy", "SSL_CERT_*"),
            **stores.environment_for(uri),
            **devices.child_environment(held),
        },
        time_limit=config().load_drill_limit,
        keep_going=keep_going,
    )
    return ending, json.loads(result.read_text()) if result.exists() else None
