"""Carry out an import: write its rows hidden, then show them all in one transaction."""

import gc
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.core.exceptions import ValidationError
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error, transaction

from kb.importers.base import Options, Outcome
from kb.importers.effects import apply_to_fleets
from kb.importers.staging import Staging
from kb.models.imports import Import, ImportBatch
from kb.models.incident import Incident
from registry.importers import removing
from registry.importers.finishing import end, finishing_steps, tidy
from registry.importers.formats import FORMATS, check_request, like
from registry.models.attempt import Attempt
from trainkeep.errors import TrainkeepError
from trainkeep_site.core.batches import batched
from trainkeep_site.core.locks import in_slices, lock_imports
from trainkeep_site.core.masking.notice import collect_masked, note_masked
from trainkeep_site.core.text import storable

State = Import.State
Progress = Callable[[float], object]
_PROGRESS_SECONDS = 0.5
_USUAL_THRESHOLDS = gc.get_threshold()
# With another value of one of these, the same bytes are another source.
_IDENTITY = ("fleet", "node", "sheet")


def new_import(
    format: str,
    data: bytes,
    options: Options,
    *,
    actor: str,
    preview: bool = False,
    name: str = "",
    replace: int | None = None,
) -> Import:
    """An unsaved record of what is asked for."""
    check_request(format, data, options)
    return Import(
        format=format,
        file_name=" ".join(storable(name).split())[:200],
        digest=hashlib.sha256(data).hexdigest(),
        options=options.given(),
        preview=preview,
        state=State.QUEUED,
        replaces=None if replace is None else _replaceable(replace),
        created_by=actor,
    )


def import_file(
    format: str, data: bytes, options: Options, *, progress: Progress | None = None, **about: Any
) -> Outcome:
    """Store what a file holds, here and now. `about` is as for `new_import`.

    Raises ValidationError, keyed by `file` (one message for each bad line) or by an option.
    """
    source = new_import(format, data, options, **about)
    if source.preview:
        outcome = run(source, data, progress)
    else:
        with lock_imports(wait=True):
            outcome = run(source, data, progress)
    if source.errors:
        raise ValidationError(source.errors)
    return outcome


def run(source: Import, data: bytes, progress: Progress | None = None) -> Outcome:
    """Needs the import lock, except for a preview. A refusal is left in `source.errors`.

    A record that was unsaved is kept only if the import changed something.
    """
    is_job = source.pk is not None
    if not source.preview:
        tidy()
    staging = Staging(source, _reporter(source, progress))
    try:
        with collect_masked() as masked, _collecting_seldom():
            _stage(source, data, staging)
        for field in masked:
            note_masked(field)
        source.outcome = _as_json(staging.outcome) | ({"masked": sorted(masked)} if masked else {})
        _conclude(source, staging)
    except (Exception, KeyboardInterrupt) as error:
        if _is_stored(source):
            if is_job or not isinstance(error, Error | ValidationError):
                raise
            later = "a worker or the next import will finish it"
            raise TrainkeepError(f"{source} is stored, and {later}: {error}") from error
        if not isinstance(error, ValidationError):
            # A job is tried again. If the database is down, the next import clears up.
            if source.pk and not is_job:
                with suppress(Error):
                    _abandon(source)
                    source.delete()
            raise
        source.errors = error.message_dict
        source.outcome = _as_json(Outcome(columns=staging.outcome.columns, preview=source.preview))
        _abandon(source)
    if not is_job and source.pk and source.state != State.DONE:
        source.delete()
    return staging.outcome


def _stage(source: Import, data: bytes, staging: Staging) -> None:
    options = Options(**_settle_options(source, staging))
    source.state = State.RUNNING
    if source.pk or not source.preview:
        source.save()
    if earlier := source.replaces:
        staging.replaced_batches.update(earlier.batches.values_list("id", flat=True))
        staging.outcome.replaces = earlier.pk
        had = sum(
            model.objects.filter(import_batch__source=earlier).count()
            for model in (Incident, Attempt)
        )
    FORMATS[source.format].read(data, options, staging)
    staging.add_warnings()
    staging.outcome.removed = had - staging.kept if earlier else 0


def _settle_options(source: Import, staging: Staging) -> dict[str, Any]:
    """The same file with other options is a better reading of it, and replaces the earlier one."""
    if source.replaces_id:
        source.replaces = _replaceable(source.replaces_id)
        return dict(source.options)
    same = Import.objects.filter(
        digest=source.digest, format__in=like(source.format), state=State.DONE
    )
    for earlier in same.order_by("-id"):
        if all(earlier.options.get(name) == source.options.get(name) for name in _IDENTITY):
            source.options = earlier.options | source.options
            if source.options == earlier.options:
                staging.corrects = False
                staging.outcome.notes.append(f"This is the file of {earlier}, and is read as then.")
            elif not earlier.built_on_by.filter(state=State.DONE).exists():
                source.replaces = earlier
                staging.outcome.notes.append(
                    f"This is the file of {earlier} with other options, so it replaces that."
                )
            break
    return dict(source.options)


def _replaceable(key: int) -> Import:
    earlier = Import.objects.filter(pk=key).first() if 0 < key < 2**63 else None
    if earlier is None:
        raise ValidationError({"replace": f"There is no import {key}."})
    if earlier.state != State.DONE:
        raise ValidationError({"replace": f"Import {key} is {earlier.state}, and not in force."})
    return earlier


def _conclude(source: Import, staging: Staging) -> None:
    is_news = not source.preview and bool(
        source.replaces or staging.effects.are_news or source.batches.exists()
    )
    if not is_news:
        for step in staging.afterwards:
            step()
        source.outcome |= {"attempts": vars(staging.outcome.attempts)}
        end(source, State.PREVIEWED if source.preview else State.UNCHANGED)
        return
    source.effects = staging.effects.to_json()
    source.outcome["id"] = staging.outcome.id = source.pk
    in_use, finishing = removing.attempts_in_use(staging.replaced_batches), finishing_steps(source)

    def steps() -> Iterator[None]:
        _show(source, staging)
        removing.hide(staging.replaced_batches, in_use)
        yield
        for step in staging.afterwards:
            step()
            yield
        source.outcome |= {"attempts": vars(staging.outcome.attempts)}
        yield from finishing

    in_slices(steps())
    staging.outcome.warnings = source.outcome["warnings"]


def _show(source: Import, staging: Staging) -> None:
    """The moment at which the import is stored. It takes no longer for more rows."""
    apply_to_fleets(source)
    source.batches.update(hidden=False)
    for batches in batched(staging.relied_on):
        owners = ImportBatch.objects.filter(id__in=batches).values_list("source", flat=True)
        source.builds_on.add(*set(owners) - {source.pk, source.replaces_id})
    if earlier := source.replaces:
        earlier.batches.update(source=source)
        earlier.corrections.update(source=source)
        source.built_on_by.add(*earlier.built_on_by.exclude(pk=source.pk))
        Import.objects.filter(pk=earlier.pk).update(state=State.REPLACED)
    source.state, source.progress = State.FINISHING, 1
    source.save()


def _is_stored(source: Import) -> bool:
    """Ask the database: the transaction that showed its rows may have failed."""
    if source.state in (State.FINISHING, State.DONE):
        with suppress(Error):
            source.refresh_from_db(fields=["state"])
    return source.state in (State.FINISHING, State.DONE)


def _abandon(source: Import) -> None:
    if source.pk:
        source.state = State.RUNNING
        in_slices(removing.purge(source))
    end(source, State.FAILED)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Searching the rows in memory for cycles, again and again, takes a seventh of the time."""
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*_USUAL_THRESHOLDS)


def _reporter(source: Import, progress: Progress | None) -> Callable[[float], None]:
    due = time.monotonic() + _PROGRESS_SECONDS

    def report(fraction: float) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        if progress:
            progress(fraction)
        if source.pk:
            with transaction.atomic():
                Import.objects.filter(pk=source.pk).update(progress=fraction)
        due = time.monotonic() + _PROGRESS_SECONDS

    return report


def _as_json(outcome: Outcome) -> dict[str, Any]:
    return dict(json.loads(json.dumps(outcome.to_dict(), cls=DjangoJSONEncoder)))
