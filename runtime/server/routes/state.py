"""Routes for the state as a whole: its history, undo and redo, purge, merge and backup."""

import asyncio
import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from ...classifier import Classifier
from ...diagnostics.quality import get_confirmation_setting_name
from ...errors import DataError, NotFoundError, StateError
from ...results import ChangeInfo, MergeReport
from ...store.catalog import Catalog
from ...store.history import describe_next_redo, describe_next_undo, list_changes
from .examples import ExampleCount
from .parameters import FILE_BODY, App, WritableApp, describe_response

_SQLITE_MEDIA_TYPE = "application/vnd.sqlite3"
_UPLOADED_FILE_NAME = "the uploaded file"

router = APIRouter(tags=["state"])


@dataclass(frozen=True)
class History:
    """The history of the state.

    Attributes:
        changes: The changes, oldest first.
        undo: The change that `/v1/undo` would undo, if any.
        redo: The change that `/v1/redo` would redo, if any.
    """

    changes: list[ChangeInfo]
    undo: ChangeInfo | None
    redo: ChangeInfo | None


@dataclass(frozen=True)
class RequestOutcome:
    """The outcome of a request that had an idempotency key.

    Attributes:
        done: Whether the request has succeeded. It is false while the request is being processed.
        reply: The body of its response, or null if there is none or it is no longer available.
    """

    done: bool
    reply: Any


@router.get("/v1/history")
def get_history(app: App, last: Annotated[int, Query(ge=0, description="0 for all.")] = 0) -> History:
    """Return the `last` changes, oldest first."""
    catalog = app.models.current.store.read_catalog()
    labels_by_setting = _find_confirmed_labels(catalog)

    def add_label(change: ChangeInfo) -> ChangeInfo:
        label = labels_by_setting.get(change.fields.get("name", "")) if change.code == "set_setting" else None
        return replace(change, fields=change.fields | {"label": label}) if label else change

    changes = list(map(add_label, list_changes(catalog)[-last:]))
    undo = describe_next_undo(catalog)
    redo = describe_next_redo(catalog)
    return History(changes, undo and add_label(undo), redo and add_label(redo))


@router.post("/v1/undo")
async def undo_change(app: WritableApp, change: str | None = None) -> ChangeInfo:
    """Undo the change whose id is `change`, or by default the latest active change."""
    return await app.apply_change(lambda classifier: classifier.undo(change))


@router.post("/v1/redo")
async def redo_change(app: WritableApp, change: str | None = None) -> ChangeInfo:
    """Redo the change whose id is `change`, or by default the change that was undone last."""
    return await app.apply_change(lambda classifier: classifier.redo(change))


@router.get("/v1/replies/{key}")
async def get_request_outcome(app: App, key: str) -> RequestOutcome:
    """Return the outcome of the request whose `Idempotency-Key` header was `key`."""
    if app.idempotency.is_pending(key):
        return RequestOutcome(done=False, reply=None)
    record = await app.idempotency.find_record(key)
    if record is None:
        raise NotFoundError(
            "No response is recorded for this key: the request failed, never arrived, or is too old.",
            code="reply_not_found",
        )
    return RequestOutcome(done=True, reply=json.loads(record.response or "null"))


@router.post("/v1/purge")
async def purge_examples(app: WritableApp) -> ExampleCount:
    """Permanently erase the removed, deleted and undone examples, and return their number."""
    example_count = await app.apply_change(lambda classifier: classifier.purge())
    app.review_queue.purge_archive()
    app.previews.clear_previews()
    return ExampleCount(example_count)


@router.post("/v1/merge", openapi_extra=FILE_BODY)
async def merge_state(request: Request, app: WritableApp, dry_run: bool = False, force: bool = False) -> MergeReport:
    """Merge another device's state into this one. The body is the file that its `/v1/backup` returns."""
    content = await request.body()
    return await app.apply_change(lambda classifier: _merge_uploaded_state(classifier, content, dry_run, force))


@router.get("/v1/backup", response_class=Response, responses=describe_response(_SQLITE_MEDIA_TYPE))
async def download_backup(app: App) -> Response:
    """Return a consistent copy of the state file."""
    await asyncio.to_thread(app.save_counts)
    headers = {"Content-Disposition": 'attachment; filename="backup.state.db"'}
    return Response(await app.run_query(_create_backup), headers=headers, media_type=_SQLITE_MEDIA_TYPE)


def _find_confirmed_labels(catalog: Catalog) -> dict[str, str]:
    """Return the label of each example by the name of the setting that would confirm it."""
    return {get_confirmation_setting_name(catalog, key): example.label for key, example in catalog.examples.items()}


def _merge_uploaded_state(classifier: Classifier, content: bytes, dry_run: bool, force: bool) -> MergeReport:
    with tempfile.TemporaryDirectory(prefix="cil-") as directory:
        path = Path(directory, "uploaded.db")
        path.write_bytes(content)
        try:
            return classifier.merge(path, dry_run, force)
        except StateError as error:
            if error.fields.get("path") != str(path):
                raise
            # The request is at fault, not the server's state, and the temporary path means nothing to the client.
            text = str(error).replace(str(path), _UPLOADED_FILE_NAME)
            raise DataError(text, code="merge_source_invalid", cause=error.code) from error


def _create_backup(classifier: Classifier) -> bytes:
    if not classifier.history():
        raise NotFoundError("There is nothing to back up: the state has no changes.", code="backup_empty")
    with tempfile.TemporaryDirectory(prefix="cil-") as directory:
        path = Path(directory, "state.db")
        classifier.backup(path)
        return path.read_bytes()
