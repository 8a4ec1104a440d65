"""Asks the registry whether this job should start at all."""

from collections.abc import Sequence

from trainkeep.api.client import RequestRefused, ServerUnavailable, route
from trainkeep.api.errors import StartRefused
from trainkeep.api.run_context import RunContext
from trainkeep.api.run_name import RunName

_REQUEST_SECONDS = 10.0


class StartCheck:
    """Call `run` before asking where to resume, and again after, when a server has answered."""

    def __init__(
        self,
        context: RunContext,
        name: RunName,
        nodes: Sequence[str],
        *,
        fleet: str | None,
        directory: str | None,
        saves_there: bool,
    ) -> None:
        self._context = context
        self._has_passed = False
        self._question = {
            "nodes": list(nodes),
            "fleet": fleet,
            "directory": directory,
            "saves_there": saves_there,
            "name_inferred": name.is_inferred,
            "array_run": name.array_run,
        }

    def run(self) -> None:
        """Raise StartRefused if the server refuses the start. An unreachable server allows it."""
        if self._has_passed or self._context.client is None:
            return
        client = self._context.client.with_timeout(_REQUEST_SECONDS)
        try:
            # The last attempt may have left the report that puts one of these nodes in quarantine.
            self._context.spool.deliver(client)
            answer = client.post(route("runs", self._context.run, "start-check"), self._question)
        except (ServerUnavailable, RequestRefused):
            return
        if refusals := answer.get("refusals"):
            raise StartRefused(" ".join(each["message"] for each in refusals))
        self._has_passed = True
