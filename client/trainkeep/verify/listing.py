"""List a checkpoint's tensors, and compare those of two checkpoints."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainkeep.formats import iter_tensors
from trainkeep.formats.detect import LayoutReader
from trainkeep.formats.dtypes import is_float
from trainkeep.manifest import new_hasher
from trainkeep.storage import open_location
from trainkeep.verify.file_result import TensorStats
from trainkeep.verify.frameworks import format_of
from trainkeep.verify.inventory import Inventory
from trainkeep.verify.outline import outline
from trainkeep.verify.profiles import without_steps
from trainkeep.verify.reader_pool import Progress, ReaderPool
from trainkeep.verify.report import Finding, printable
from trainkeep.verify.steps import counters_of

Row = dict[str, Any]


@dataclass
class Listing:
    format: str
    step: int | None
    tensors: list[Row]
    findings: list[Finding]  # Why some tensors may be absent from the list.


def list_tensors(
    uri: str | os.PathLike[str],
    *,
    statistics: bool = False,
    digests: bool = False,
    progress: Progress | None = None,
) -> Listing:
    """Only headers are read, unless statistics or digests are asked for."""
    inventory = Inventory(open_location(uri), None)
    location = inventory.location
    if statistics:
        scans = ReaderPool(location, {}, {}, "blake3", None).scan(inventory.files, progress)
    else:
        layouts = LayoutReader(location)
        scans = [outline(location, layouts, info.path) for info in inventory.files]
    rows = [_row(scan.path, tensor, statistics) for scan in scans for tensor in scan.tensors]
    if digests:
        readable = {scan.path: scan.size for scan in scans if scan.tensors and not scan.is_damaged}
        _add_digests(uri, rows, readable, progress)
    findings = [finding for scan in scans for finding in scan.findings]
    return Listing(format_of(scans), counters_of(scans).step, rows, findings)


def _row(path: str, tensor: TensorStats, statistics: bool) -> Row:
    row: Row = {"file": path, "name": tensor.name, "dtype": tensor.dtype}
    row["shape"] = list(tensor.shape)
    if tensor.shard:
        row["corner"], row["whole_shape"] = map(list, tensor.shard)
    if statistics and is_float(tensor.dtype):
        row["max_abs"], row["nan"] = tensor.magnitude, tensor.nan
        row["inf"] = tensor.negative_inf + tensor.positive_inf
    return row


def _add_digests(
    uri: str | os.PathLike[str], rows: list[Row], sizes: dict[str, int], progress: Progress | None
) -> None:
    """A digest covers the elements in row-major order, so it is the same in every format."""
    by_place = {(row["file"], row["name"], *row.get("corner", ())): row for row in rows}
    done, total = 0, sum(sizes.values())
    for tensor in iter_tensors(uri, paths=list(sizes)):
        hasher = new_hasher()
        for chunk in tensor.chunks():
            hasher.update(chunk)
            done += len(chunk)
            if progress:
                progress(min(done, total), total)
        row = by_place[(tensor.file, printable(tensor.name), *(tensor.corner or ()))]
        row["digest"] = f"blake3:{hasher.hexdigest()}"


def compare_listings(first: Listing, second: Listing) -> Iterator[Row]:
    """One row for each tensor, whose `change` is None where the two are the same."""
    repeated = {
        key
        for listing in (first, second)
        for key, count in Counter(map(_name, listing.tensors)).items()
        if count > 1
    }

    def keyed(listing: Listing) -> dict[tuple[Any, ...], Row]:
        """Tensors pair by name, and by file only where a name occurs in several."""
        rows: dict[tuple[Any, ...], Row] = {}
        for row in listing.tensors:
            key = (without_steps(row["file"]) if _name(row) in repeated else "", _name(row))
            while key in rows:
                key = (f"{key[0]}+", key[1])
            rows[key] = row
        return rows

    before, after = keyed(first), keyed(second)
    for key, row in {**before, **after}.items():
        old, new = before.get(key), after.get(key)
        change, detail = ("removed" if old else "added"), ""
        if old and new:
            change = next((f for f in ("shape", "dtype", "digest") if old.get(f) != new.get(f)), "")
            detail = f"{old[change]} -> {new[change]}" if change in ("shape", "dtype") else ""
        change = "values" if change == "digest" else change
        yield {"change": change or None, "file": row["file"], "name": key[1], "detail": detail}


def _name(row: Row) -> str:
    return f"{row['name']}@{row['corner']}" if "corner" in row else str(row["name"])
