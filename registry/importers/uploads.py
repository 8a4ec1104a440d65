"""Keep an uploaded file for a worker, encrypted.

Its secrets cannot be masked before it is read, as a mask could swallow a separator and with it a
cell. The key derives from the secret key, which is neither in the database nor in a backup.
"""

import base64
import zlib

from cryptography.fernet import Fernet, InvalidToken
from django.db import transaction
from django.db.models import Sum
from django.db.models.functions import Length
from django.utils.crypto import salted_hmac

from kb.models.imports import Import, ImportUpload

_PART_BYTES = 2**20


def keep_upload(source: Import, data: bytes) -> None:
    """In parts, so that other writers wait for only one of them."""
    cipher = _cipher()
    for start in range(0, len(data) or 1, _PART_BYTES):
        content = cipher.encrypt(zlib.compress(data[start : start + _PART_BYTES], 1))
        with transaction.atomic():
            source.upload.create(content=content)


def read_upload(source: Import) -> bytes | None:
    """None if it was kept under another secret key."""
    cipher, parts = _cipher(), source.upload.order_by("id").values_list("content", flat=True)
    try:
        return b"".join(zlib.decompress(cipher.decrypt(bytes(part))) for part in parts.iterator(1))
    except InvalidToken:
        return None


def kept_bytes(key: int) -> int:
    parts = ImportUpload.objects.filter(source=key)
    return int(parts.aggregate(size=Sum(Length("content"), default=0))["size"])


def _cipher() -> Fernet:
    key = salted_hmac("trainkeep.uploads", "", algorithm="sha256").digest()
    return Fernet(base64.urlsafe_b64encode(key))
