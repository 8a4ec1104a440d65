"""S3 and its clones, through boto3 and the settings of `stores`."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from math import inf
from typing import Any

from trainkeep.storage.base import FileInfo, Location, Reader
from trainkeep.storage.errors import Changed, NotFound, Unreachable
from trainkeep.storage.limiter import RateLimiter
from trainkeep.storage.s3_clients import address, client_for, exceptions, translated
from trainkeep.storage.s3_versions import delete_objects
from trainkeep.storage.uris import check_relative, root_of

_BODY_ATTEMPTS = 3
# S3 takes at most 10,000 parts for an object.
_MOST_PARTS, _SMALLEST_PART = 9_000, 8 << 20


def _info(path: str, size: int, answer: dict[str, Any]) -> FileInfo:
    return FileInfo(path, size, answer["ETag"].strip('"'), answer["LastModified"].timestamp())


class S3Reader(Reader):
    chunk_size = 8 << 20
    parallel_reads = 8

    def __init__(self, client: Any, uri: str, info: FileInfo, limiter: RateLimiter | None) -> None:
        super().__init__(info, limiter)
        self._uri = uri
        self._client = client

    def _fill(self, offset: int, buffer: memoryview) -> None:
        span = f"{offset}-{offset + len(buffer) - 1}"
        for _ in range(_BODY_ATTEMPTS):  # botocore retries requests, but not a body cut short.
            with translated(self._uri):
                answer = self._client.get_object(
                    **address(self._uri), Range=f"bytes={span}", IfMatch=f'"{self.info.version}"'
                )
            try:
                if answer["ETag"].strip('"') != self.info.version:  # Some clones ignore IfMatch.
                    raise Changed(f"{self._uri} changed while it was read")
                if answer["ContentLength"] != len(buffer):
                    raise Unreachable(f"the server of {self._uri} does not honour ranges")
                if _drain(answer["Body"], buffer):
                    return
            finally:
                answer["Body"].close()
        raise Unreachable(f"the connection broke {_BODY_ATTEMPTS} times while reading {self._uri}")

    def check_unchanged(self) -> None:
        """Nothing to do: every read named the version."""


def _drain(body: Any, buffer: memoryview) -> bool:
    filled = 0
    try:
        while piece := body.read(1 << 20):
            buffer[filled : filled + len(piece)] = piece
            filled += len(piece)
    except (exceptions.BotoCoreError, OSError):
        return False
    return filled == len(buffer)


class S3Location(Location):
    """`patience` is how many seconds each request is tried for, through throttling or an outage."""

    default_threads = 8

    def __init__(
        self,
        uri: str,
        roots: Sequence[str] | None = None,
        limiter: RateLimiter | None = None,
        patience: float = 0,
    ) -> None:
        super().__init__(uri, roots, limiter)
        self._patience = patience

    @property
    def _client(self) -> Any:
        return client_for(self.uri, self._patience)

    def uri_of(self, path: str) -> str:
        uri = super().uri_of(path)
        if self._roots is not None:
            root_of(uri, self._roots)
        return uri

    def stat(self, path: str) -> FileInfo:
        uri = self.uri_of(path)
        with translated(uri):
            answer = self._client.head_object(**address(uri))
        return _info(path, answer["ContentLength"], answer)

    def open(self, path: str) -> Reader:
        return S3Reader(self._client, self.uri_of(path), self.stat(path), self._limiter)

    def upload(self, local_file: str | os.PathLike[str], path: str) -> None:
        """Store a local file as `path` under this prefix, which need not exist yet."""
        uri = f"{self.uri}/{check_relative(path)}"
        with translated(uri):
            self._client.upload_file(os.fspath(local_file), **address(uri))

    def upload_stream(self, stream: Any, size: int, path: str) -> None:
        """Store what `stream.read` gives. If that raises, no object appears."""
        from boto3.s3.transfer import TransferConfig

        part = max(_SMALLEST_PART, size // _MOST_PARTS)
        config = TransferConfig(multipart_chunksize=part, max_concurrency=4)
        config.max_in_memory_upload_chunks = 4
        uri = f"{self.uri}/{check_relative(path)}"
        with translated(uri):
            self._client.upload_fileobj(stream, **address(uri), Config=config)

    def abort_uploads(self, is_dead: Callable[[str, float], bool] = lambda *_: True) -> int:
        """Abort multipart uploads under this prefix, whose parts are billed but never listed.

        `is_dead` is given each one's path and the time at which it began. Returns how many.
        """
        bucket, prefix, count = address(self.uri)["Bucket"], self._prefix, 0
        with translated(self.uri):
            paginator = self._client.get_paginator("list_multipart_uploads")
            for page in paginator.paginate(Bucket=bucket, Prefix=prefix):
                for upload in page.get("Uploads", ()):
                    key = upload["Key"]
                    if key.startswith(prefix) and is_dead(key[len(prefix) :], self._began(upload)):
                        with suppress(self._client.exceptions.NoSuchUpload):
                            self._client.abort_multipart_upload(
                                Bucket=bucket, Key=key, UploadId=upload["UploadId"]
                            )
                            count += 1
        return count

    def _began(self, upload: dict[str, Any]) -> float:
        if "Initiated" in upload:
            return float(upload["Initiated"].timestamp())
        # Some clones do not say. With no part either, it may have begun just now.
        place = {"Bucket": address(self.uri)["Bucket"], "Key": upload["Key"]}
        with suppress(self._client.exceptions.NoSuchUpload):
            listing = self._client.list_parts(**place, UploadId=upload["UploadId"], MaxParts=1)
            for part in listing.get("Parts", ()):
                return float(part["LastModified"].timestamp())
        return inf

    def discard(self) -> None:
        """Remove all that an unfinished upload has left under this prefix."""
        self.abort_uploads()
        uris = [f"{self.uri}/{info.path}" for info in self._walk()]
        delete_objects(self._client, f"{self.uri}/", uris)

    def delete(self, paths: Iterable[str]) -> list[str]:
        try:
            uris = {self.uri_of(path): path for path in paths}
            prefix = self.uri if self.is_file else f"{self.uri}/"
        except NotFound:
            return []
        return [uris[uri] for uri in delete_objects(self._client, prefix, list(uris))]

    @property
    def _prefix(self) -> str:
        key = address(self.uri)["Key"]
        return key + "/" if key else ""

    def _is_file(self) -> bool:
        # Listing first: unlike HEAD, it tells an absent bucket from an absent key.
        denied = None
        try:
            if next(self._walk(page_size=10), None):
                return False
        except Unreachable as error:
            if not isinstance(error.__cause__, exceptions.ClientError):
                raise
            denied = error  # A reader of one object need not be allowed to list.
        try:
            if not address(self.uri)["Key"]:
                raise NotFound(f"{self.uri} is empty")
            with translated(self.uri):
                self._client.head_object(**address(self.uri))
        except NotFound as error:
            if denied:
                raise denied from error
            self._require_bucket()
            raise
        return True

    def _require_bucket(self) -> None:
        """Some clones list a bucket that does not exist as an empty one."""
        bucket = address(self.uri)["Bucket"]
        try:
            with translated(self.uri):
                self._client.head_bucket(Bucket=bucket)
        except NotFound as error:
            raise Unreachable(f"the bucket {bucket} does not exist: check the endpoint") from error
        except Unreachable:  # Rights limited to a prefix; the listing was answered.
            pass

    def _walk(self, page_size: int = 1000) -> Iterator[FileInfo]:
        bucket, prefix = address(self.uri)["Bucket"], self._prefix
        with translated(self.uri):
            paginator = self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(
                Bucket=bucket, Prefix=prefix, PaginationConfig={"PageSize": page_size}
            ):
                for item in page.get("Contents", ()):
                    if not item["Key"].endswith("/"):  # Folder markers.
                        yield _info(item["Key"][len(prefix) :], item["Size"], item)
