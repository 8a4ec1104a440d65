"""Reads files on several threads, and reads a file again before reporting it as damaged."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from trainkeep.formats.detect import LayoutReader
from trainkeep.formats.layout import FileLayout, TensorEntry
from trainkeep.manifest import FileRecord, new_hasher
from trainkeep.storage import Changed, FileInfo, Location, NotFound, StorageError
from trainkeep.verify.facts import gather_facts
from trainkeep.verify.file_pass import Abandoned, FilePass
from trainkeep.verify.file_result import ENCODED, NO_DATA, FileResult, TensorStats
from trainkeep.verify.numbers import BLOCK, Tally
from trainkeep.verify.report import Finding, error, printable, storage_finding, warning
from trainkeep.verify.sidecars import Published

Progress = Callable[[int, int], object]

_READS = 4
_SETTLE_SECONDS = 0.25
_PROGRESS_SECONDS = 0.2
_WORTH_HASHING_THREADS = 64 << 20
_MOST_HASHING_THREADS = min(4, os.cpu_count() or 1)
_MAX_FINDINGS_IN_FILE = 200
_FINGERPRINT_PRIME = 2**32 - 5  # Short in JSON, and every bit of the sum counts.


class ReaderPool:
    """One call's worth of scanning."""

    def __init__(
        self,
        location: Location,
        expected: Mapping[str, FileRecord],
        published: Mapping[str, Published],
        algorithm: str,
        threads: int | None,
    ) -> None:
        self._location = location
        self._expected = expected
        self._published = published
        self._algorithm = algorithm
        self._threads = threads or location.default_threads
        self._layouts = LayoutReader(location)
        self._pool = ThreadPoolExecutor(self._threads, "trainkeep-verify")
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._done = self._total = 0

    def scan(self, files: Sequence[FileInfo], progress: Progress | None) -> list[FileResult]:
        """`progress` is called from this thread only, and may raise to stop the work."""
        self._total = sum(info.size for info in files)
        largest_first = sorted(files, key=lambda info: -info.size)
        try:
            futures = [self._pool.submit(self._scan_file, info) for info in largest_first]
            pending = list(futures)
            while True:
                if progress:
                    progress(min(self._done, self._total), self._total)
                if not pending:
                    return sorted((f.result() for f in futures), key=lambda scan: scan.path)
                # The last to be begun: waiting for all would cost a pass over them each time.
                wait([pending[-1]], _PROGRESS_SECONDS)
                while pending and pending[-1].done():
                    pending.pop()
        finally:
            self._stopped.set()
            self._pool.shutdown(cancel_futures=True)

    def _advance(self, size: int) -> None:
        if self._stopped.is_set():
            raise Abandoned
        with self._lock:
            self._done += size

    def _scan_file(self, info: FileInfo) -> FileResult:
        path = info.path
        doubted: FileResult | None = None
        for attempt in range(_READS):
            if attempt:
                self._layouts.forget()
                with self._lock:
                    self._total += info.size
            try:
                scan = self._read(info, from_storage=attempt > 0)
            except Changed:
                doubted = None
                time.sleep(_SETTLE_SECONDS * attempt)
                continue
            except NotFound:
                return FileResult(path, is_absent=True)
            except StorageError as problem:
                return FileResult(path, findings=[storage_finding(problem, path)])
            if not scan.is_damaged:
                if doubted and doubted.version == scan.version and doubted.digest != scan.digest:
                    message = "Two reads of the file gave different bytes."
                    scan.findings.append(warning("unstable_read", path, message))
                return scan
            if doubted and doubted.digest == scan.digest:
                return scan
            doubted = FileResult(path, digest=scan.digest, version=scan.version)
        message = f"It read differently each of {_READS} times; it may still be being written."
        return FileResult(path, findings=[warning("still_changing", path, message)])

    def _hashing_threads(self, size: int) -> int:
        """Hashing goes in order, so on one thread it would hold up all who share a large file."""
        if size < _WORTH_HASHING_THREADS:
            return 1
        return max(1, min(round(self._threads * size / self._total), _MOST_HASHING_THREADS))

    def _read(self, listed: FileInfo, from_storage: bool) -> FileResult:
        path = listed.path
        record, published = self._expected.get(path), self._published.get(path)
        algorithm = record.algorithm if record else self._algorithm
        algorithms = {algorithm, "sha256" if published else algorithm}
        threads = self._hashing_threads(listed.size)
        hashers = {name: new_hasher(name, threads) for name in algorithms}
        with self._location.open(path) as file:
            if from_storage:
                file.drop_cache()
            layout = self._layouts.read(file)
            file_pass = FilePass(file, layout, list(hashers.values()), self._advance)
            # These queue behind the other files, so threads share a file only when none is left.
            with suppress(RuntimeError):  # The pool is shutting down.
                for _ in range(min(self._threads - 1, file.size // file.chunk_size)):
                    self._pool.submit(file_pass.work)
            file_pass.finish()
            file.check_unchanged()
        info = file.info
        digests = {name: f"{name}:{hasher.hexdigest()}" for name, hasher in hashers.items()}
        scan = FileResult(path, layout.format, info.size, digests[algorithm], info.version)
        scan.modified_at = info.modified_at
        scan.findings += _digest_findings(scan, digests, record, published)
        scan.findings += layout_findings(path, layout)
        scan.findings += _findings_of_pass(path, layout, file_pass)
        layout.checksums.clear()
        while layout.tensors:  # Each entry is freed as its row is made.
            scan.tensors.append(tensor_stats(layout.tensors.pop(), file_pass.tallies.pop()))
        scan.tensors.reverse()
        scan.facts = gather_facts(path, layout, scan.tensors)
        return scan


def _digest_findings(
    scan: FileResult,
    digests: dict[str, str],
    record: FileRecord | None,
    published: Published | None,
) -> Iterator[Finding]:
    if record and record.size != scan.size:
        message = f"It has {scan.size:,} bytes, and was saved with {record.size:,}."
        yield error("size_mismatch", scan.path, message)
    elif record and record.digest != scan.digest:
        message = f"Its digest is {scan.digest}, and was {record.digest} when it was saved."
        yield error("digest_mismatch", scan.path, message)
    elif published and published.digest != digests["sha256"]:
        message = f"Its digest is {digests['sha256']}; {published.sidecar} has {published.digest}."
        yield error("digest_mismatch", scan.path, message)


def layout_findings(path: str, layout: FileLayout) -> Iterator[Finding]:
    for problem in layout.problems[:_MAX_FINDINGS_IN_FILE]:
        report = warning if problem.code == "not_inspected" else error
        yield report(problem.code, path, str(problem), problem.tensor or None)


def _findings_of_pass(path: str, layout: FileLayout, file_pass: FilePass) -> Iterator[Finding]:
    if file_pass.unmeasured:
        message = f"{file_pass.unmeasured:,} of its tensors are views of the same bytes."
        yield warning("not_inspected", path, message)
    checks = zip(layout.checksums, file_pass.crcs, strict=True)
    for record in [checksum for checksum, crc in checks if checksum.crc != crc][:50]:
        inside = (
            tensor.name
            for tensor in layout.tensors
            if tensor.source is record.source and 0 <= tensor.offset - record.offset < record.length
        )
        message = f"The record {record.record:.100} fails its CRC: it changed after it was written."
        yield error("crc_mismatch", path, message, next(inside, None))


def tensor_stats(tensor: TensorEntry, tally: Tally) -> TensorStats:
    other_blocks = tensor.length // BLOCK - tally.zero_blocks
    return TensorStats(
        name=printable(tensor.name),
        dtype=printable(tensor.dtype),
        shape=tensor.shape,
        offset=NO_DATA if tensor.length < 0 else ENCODED if tensor.source else tensor.offset,
        shard=tensor.shard,
        low=tally.low,
        high=tally.high,
        nan=tally.nan,
        negative_inf=tally.negative_inf,
        positive_inf=tally.positive_inf,
        typical=tally.typical,
        fingerprint=tally.fingerprint % 2**64 % _FINGERPRINT_PRIME,
        zero_bytes=tally.zero_blocks * BLOCK,
        is_sparse=tally.scattered_zeros > max(2, other_blocks // 4),
        holes=tally.holes,
    )
