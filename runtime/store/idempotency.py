"""Durable idempotency records, which let a client retry a request without applying its change twice.

A record is written in the same transaction as its change. Records stay in one state: a merge does not import them.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import msgspec

from ..errors import DataError
from .database import Database
from .writer import Writer

MAX_RECORD_COUNT = 1024
MAX_RESPONSE_BYTES = 2**18


class DuplicateRequestError(DataError):
    """A change was already applied under the same idempotency key."""


class RequestRecord(msgspec.Struct, frozen=True):
    """The stored outcome of a request that succeeded.

    Attributes:
        fingerprint: The caller's hash of the request. It is None after a purge, because it derives from user data.
        change_id: The id of the change that the request made, or None if it changed nothing.
        response: The caller's encoded response. It is None after a purge, if it exceeds `MAX_RESPONSE_BYTES`, or if
            the process ended between the commit and `Store.save_response`.
    """

    fingerprint: str | None
    change_id: str | None = None
    response: bytes | None = None


@dataclass
class BoundRequest:
    """The request that the current context is serving, and whether its record has been committed."""

    key: str
    fingerprint: str
    is_recorded: bool = False


_bound_request: ContextVar[BoundRequest | None] = ContextVar("bound_request", default=None)


@contextmanager
def bind_request(key: str, fingerprint: str) -> Iterator[None]:
    """Record a request with the first change, other than an automatic one, that this thread commits in the block.

    A transaction in the block raises `DuplicateRequestError`, and changes nothing, if `key` already has a record.

    Args:
        key: The client's idempotency key.
        fingerprint: A hash of the request, by which the caller detects the reuse of `key` for another request.
    """
    token = _bound_request.set(BoundRequest(key, fingerprint))
    try:
        yield
    finally:
        _bound_request.reset(token)


def claim_bound_request(writer: Writer) -> BoundRequest | None:
    """Find the request that a transaction must record.

    Args:
        writer: A writer that has the write lock.

    Returns:
        The bound request, or None if there is none or it is already recorded.

    Raises:
        DuplicateRequestError: Another thread or process has recorded the same key.
    """
    request = _bound_request.get()
    if not request or request.is_recorded:
        return None
    if writer.read_request(_hash_key(request.key)) is not None:
        raise DuplicateRequestError(
            "A change was already applied under this idempotency key. Use a new key for each request.",
            code="duplicate_request",
        )
    return request


def write_record(writer: Writer, key: str, record: RequestRecord) -> None:
    """Store `record` under `key` through `writer`, which has the write lock, and evict the oldest records."""
    writer.write_request(_hash_key(key), msgspec.json.encode(record), MAX_RECORD_COUNT)


def read_record(database: Database, key: str) -> RequestRecord | None:
    """Return the record of `key` in `database`, or None if there is none."""
    data = database.read_request(_hash_key(key))
    if data is None:
        return None
    with database.wrap_validation_errors():
        return msgspec.json.decode(data, type=RequestRecord)


def redact_records(database: Database, writer: Writer) -> None:
    """Erase the fingerprints and responses in `database` through `writer`, which has the lock. The keys stay used."""
    for hashed_key in writer.list_request_keys():
        with database.wrap_validation_errors():
            record = msgspec.json.decode(writer.read_request(hashed_key) or b"", type=RequestRecord)
        if record.fingerprint is not None:
            redacted = RequestRecord(None, record.change_id)
            writer.write_request(hashed_key, msgspec.json.encode(redacted), MAX_RECORD_COUNT)


def _hash_key(key: str) -> str:
    """Return a hash of `key`. A client may put a file name or a label in a key, and keys outlive a purge."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]
