"""Load a backup, into SQLite or PostgreSQL, whichever it came from. The service may be live."""

import argparse
from pathlib import Path

from trainkeep_site import bootstrap, terminal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="what `trainkeep backup` wrote")
    parser.add_argument("--replace", action="store_true", help="discard the existing records")
    bootstrap.add_data_dir_option(parser)


def run(args: argparse.Namespace) -> int:
    bootstrap.start_django(args)
    from django.conf import settings

    from trainkeep_site.backups.transfer import restore
    from trainkeep_site.core.config import config_path
    from trainkeep_site.core.installation import WHAT_IS_OFF

    done = restore(args.file, replace=args.replace, actor=terminal.actor())
    print(f"Restored {done['records']:,} records, as they were at {done['created_at'][:19]}Z.")
    if done["config"]:
        print(f"Its configuration is in {done['config']}. To use it, move it to {config_path()}.")
    if lacking := [r for r in done.get("storage_roots", ()) if r not in settings.STORAGE_ROOTS]:
        print(f"It had storage roots that are not set here: {', '.join(lacking)}")
    for one in done["dropped_taints"]:
        what = f"{one.cause} at {one.occurred_at:%F %T}Z: {one.title}"
        print(f"It lacks an incident that tainted, so log this again: {what}")
    print(f"The installation is inactive. {WHAT_IS_OFF}")
    print("Once the original is stopped for good, run `trainkeep activate`.")
    return 0
