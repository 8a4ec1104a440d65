"""Opens the job that this process was started for: a real attempt, or a drill."""

import os
from collections.abc import Callable

from trainkeep.drill.mode import current_drill
from trainkeep.storage import normalize_uri
from trainkeep.training.drill_job import DrillJob
from trainkeep.training.job import Job
from trainkeep.training.options import Options
from trainkeep.training.real_job import RealJob


def open_job(
    directory: str | os.PathLike[str],
    options: Options,
    find_unknown: Callable[[], str | None],
    *,
    rotate: bool = False,
    insist: bool = False,
    saves_there: bool = True,
) -> Job:
    """A collective. Raises ResumeError on every rank if the job must not start.

    find_unknown: names any finished checkpoint that lies in the directory.
    rotate: delete what the run's retention does not keep.
    insist: `options.resume` holds even for a requeue, since the framework has gone by it.
    saves_there: checkpoints will be registered in the directory, so the server must reach it.
    """
    if drill := current_drill():
        return DrillJob(drill, exact=options.exact)
    return RealJob(
        normalize_uri(directory),
        options,
        find_unknown,
        rotate=rotate,
        insist=insist,
        saves_there=saves_there,
    )
