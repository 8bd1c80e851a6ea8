"""Routes for classes, domains and the calibration."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request

from ...common.names import NEGATIVE_LABEL
from ...errors import Message
from ...results import Calibration, Contents
from ...store.identity import Identities
from .examples import RemovalResult, apply_removal
from .parameters import LABELED_IMAGES_BODY, App, CalibrationOptions, Label, WritableApp, read_labeled_samples

router = APIRouter(tags=["classes, domains and calibration"])


@dataclass(frozen=True)
class RenameResult:
    """The warnings of a rename, as texts in `notes` and with their codes in `warnings`."""

    notes: list[str]
    warnings: list[Message]


@dataclass(frozen=True)
class Identity:
    """The current `name` of a class or a domain, and its `ids`: its own first, then those that were joined into it."""

    name: str
    ids: list[str]


@dataclass(frozen=True)
class IdentityList:
    """The identities of the `classes` and of the `domains`."""

    classes: list[Identity]
    domains: list[Identity]


@router.get("/v1/classes")
def list_classes(app: App) -> Contents:
    """List the classes and the domains, with their numbers of examples."""
    return app.models.current.contents()


@router.get("/v1/ids")
def list_identities(app: App) -> IdentityList:
    """List the ids of each class and domain. A client can follow an id through renames and joins."""
    identities = app.models.current.store.read_catalog().identities
    return IdentityList(_describe_identities(identities["class"]), _describe_identities(identities["domain"]))


@router.delete("/v1/classes", response_model_exclude_none=True)
async def remove_class(app: WritableApp, label: Label) -> RemovalResult:
    """Remove the class `label`, and return its number of examples."""
    return await apply_removal(app, lambda classifier: classifier.remove(label))


@router.patch("/v1/classes")
async def rename_class(app: WritableApp, label: Label, to: str) -> RenameResult:
    """Change the name of the class `label` to the value of `to`."""
    warnings = await app.apply_change(lambda classifier: classifier.store.change_name(label, to))
    return RenameResult([warning.text for warning in warnings], warnings)


@router.post("/v1/classes/join", response_model_exclude_none=True)
async def join_classes(app: WritableApp, label: Label, into: str) -> RemovalResult:
    """Make the class `label` part of the class `into`, and return the number of examples that `label` had."""
    return await apply_removal(app, lambda classifier: classifier.join(label, into))


@router.delete("/v1/domains", response_model_exclude_none=True)
async def remove_domain(app: WritableApp, name: str) -> RemovalResult:
    """Remove the domain `name` with its examples, and return their number."""
    return await apply_removal(app, lambda classifier: classifier.remove_domain(name))


@router.patch("/v1/domains")
async def rename_domain(app: WritableApp, name: str, to: str) -> RenameResult:
    """Change the name of the domain `name` to the value of `to`."""
    warnings = await app.apply_change(lambda classifier: classifier.store.change_name(name, to, "domain"))
    return RenameResult([warning.text for warning in warnings], warnings)


@router.get("/v1/thresholds")
def get_thresholds(app: App) -> dict[str, float]:
    """Return, for each active domain, the score below which an image is unknown."""
    return app.models.current.thresholds


@router.post("/v1/calibration", openapi_extra=LABELED_IMAGES_BODY)
async def calibrate_threshold(request: Request, app: WritableApp, options: CalibrationOptions) -> Calibration:
    """Store a target with the held-out labeled images in the body. The rejection rule is refitted at each change."""
    samples = await read_labeled_samples(request, app)
    return await app.apply_change(lambda classifier: classifier.calibrate(samples, **options))


@router.put("/v1/calibration", status_code=204)
async def set_min_confidence(app: WritableApp, min_confidence: Annotated[float, Query(ge=0, lt=1)]) -> None:
    """Make every prediction whose confidence is below `min_confidence` unknown. The threshold does not change."""
    await app.apply_change(lambda classifier: classifier.set_min_confidence(min_confidence))


@router.delete("/v1/calibration", status_code=204)
async def reset_calibration(app: WritableApp) -> None:
    """Return to the default threshold, with no minimum confidence."""
    await app.apply_change(lambda classifier: classifier.reset_calibration())


def _describe_identities(identities: Identities) -> list[Identity]:
    return [
        Identity(name, list(dict.fromkeys([root, *identities.members.get(root, ())])))
        for name, root in identities.roots_by_name.items()
        if name != NEGATIVE_LABEL
    ]
