"""Calibration: a target and held-out images are stored once, and the rejection rules are refitted for every model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from ..backends.base import Backend
from ..common.formatting import format_count, format_names
from ..datasets.discovery import LabeledData, load_samples
from ..errors import DataError, Message
from ..results import Calibration, CalibrationStatus, Contents, SeldomAnswered
from ..scoring.rejection import RejectionRule
from ..scoring.risk_control import CalibrationSet, CalibrationTarget, fit_alternative_rules, fit_rule, override_rule
from ..scoring.scorer import Scorer
from ..scoring.statistics import group_indices
from ..store.listing import describe_unusable_calibration
from ..store.operations import Target
from ..store.store import Store
from .held_out import HeldOutImage, HeldOutSet, build_held_out_image, embed_held_out_samples
from .model import Model, ModelSnapshot
from .observation import HeldOutLoader

_MIN_CLASS_COVERAGE = 0.5  # A class with a lower coverage is listed in `seldom_answered`, and needs more examples.
_MIN_DOMAIN_IMAGES = 20  # A domain with fewer relevant images is fitted to the images of all domains.
_MAX_ITERATIONS = 3


@dataclass
class _Fit:
    """The result of fitting a target.

    Attributes:
        scorer: The scorer with the fitted rules.
        calibration_set: The held-out images, as that scorer scores them.
        domains: The domain of each image, [images].
        errors: For each domain in which the target cannot be met, the cause.
        pooled_domains: The domains that were fitted to the images of all domains.
        warnings: The warnings about the limits of the guarantee.
    """

    scorer: Scorer
    calibration_set: CalibrationSet
    domains: np.ndarray
    errors: dict[str, DataError] = field(default_factory=dict)
    pooled_domains: list[str] = field(default_factory=list)
    warnings: list[Message] = field(default_factory=list)

    def compute_answered_mask(self) -> np.ndarray:
        """Return a mask of the images that get a label, [images]."""
        is_answered = np.zeros(len(self.domains), bool)
        for domain, rule in self.scorer.rules.items():
            is_in_domain = self.domains == domain
            if domain not in self.errors:
                is_answered[is_in_domain], _ = self.calibration_set.select_images(is_in_domain).apply_rule(rule)
        return is_answered


def calibrate_store(
    store: Store | None,
    model: ModelSnapshot,
    backend: Backend,
    data: LabeledData,
    target: CalibrationTarget,
    *,
    bgr: bool = False,
    keep_crops: bool = False,
    progress: bool = False,
) -> Calibration:
    """Fit the rejection rules to labeled images, and store the target with those images as one change.

    Args:
        store: The run or the state, or None to store nothing.
        model: The model of the store.
        backend: The back end that runs the encoder.
        data: The path of a data set, or (image, box, label) triples. Stored examples are skipped.
        target: The target to meet.
        bgr: Whether the channel order of arrays is BGR.
        keep_crops: Whether to store a crop of each image, so that the calibration survives a change of the encoder.
        progress: Whether to show a progress bar.

    Returns:
        The calibration.

    Raises:
        DataError: The model has no class, or the images cannot verify the target.
        StateError: The store cannot be written.
    """
    samples, dataset_warnings = load_samples(data, bgr, "val")
    if model.scorer.head is None:
        raise DataError("There is nothing to calibrate, because no class has been added.", code="no_classes")
    if isinstance(samples, Sequence):
        backend = backend.select_bulk_backend(len(samples))
    loader = HeldOutLoader(model.catalog, progress, with_crops=keep_crops and store is not None)
    images: dict[str, HeldOutImage] = {}
    with store.open_writer() if store else nullcontext() as writer:
        for sample, vectors in embed_held_out_samples(model, backend, loader.decode_samples(samples)):
            image = build_held_out_image(model, vectors, sample.hash, sample.label)
            if image is None:  # Rounding to float16 moved it into another domain.
                continue
            images[sample.hash] = image
            if writer:
                for key, vector in vectors.items():
                    writer.stage_vector(key, vector)
                if sample.crop:
                    writer.stage_crop(sample.hash, sample.crop)
        if not images:
            raise _make_no_images_error(loader)
        calibration = fit_calibration(model, [images[example_hash] for example_hash in sorted(images)], target)
        if store:
            with store.open_transaction(writer) as transaction:
                labels = {example_hash: image.label for example_hash, image in images.items()}
                transaction.set_target(Target(*target.get_parameter()), labels)
    return replace(
        calibration,
        taught=loader.skipped_count,
        errors=tuple(loader.errors),
        warnings=(*dataset_warnings, *loader.get_warnings(), *calibration.warnings),
    )


def fit_calibration(model: Model, images: Sequence[HeldOutImage], target: CalibrationTarget) -> Calibration:
    """Fit the rejection rule of each domain to embedded images, and describe the trade-off.

    Args:
        model: A model that has a head.
        images: One or more held-out images.
        target: The target to meet.

    Returns:
        The calibration, with no skipped or unreadable images.

    Raises:
        DataError: The images cannot verify the target in any of their domains.
    """
    fit = _fit_target(model, images, target)
    ((main_domain, _),) = Counter(fit.domains.tolist()).most_common(1)
    if fit.errors.keys() >= set(fit.domains):
        raise fit.errors[main_domain]
    status = _describe_fit(fit, images, target)
    calibration_set = fit.calibration_set
    rule = fit.scorer.rules[main_domain]
    chosen = calibration_set.compute_trade_off(rule, fit.compute_answered_mask())
    base_rule = calibration_set.refit_confidence(model.scorer.default_rules[main_domain])
    alternatives = map(calibration_set.compute_trade_off, fit_alternative_rules(target, calibration_set, base_rule))
    curve = {(point.threshold, point.min_confidence): point for point in (*alternatives, chosen)}
    image_counts = Counter(image.label for image in images)
    low_coverages = [
        SeldomAnswered(label, image_counts[label], coverage)
        for label, coverage in status.class_coverages.items()
        if coverage < _MIN_CLASS_COVERAGE
    ]
    return Calibration(
        chosen=chosen,
        curve=tuple(curve[key] for key in sorted(curve)),
        known=int(calibration_set.is_known.sum()),
        foreign=int((~calibration_set.is_known).sum()),
        taught=0,
        seldom_answered=tuple(sorted(low_coverages, key=lambda coverage: coverage.answered)),
        parameters=rule.export_parameters(),
        thresholds=dict(fit.scorer.thresholds),
        warnings=(*fit.warnings, *status.warnings),
    )


def refit_calibration(model: ModelSnapshot, held_out: HeldOutSet) -> ModelSnapshot:
    """Fit a new model's rejection rules to the target in its catalog.

    Args:
        model: A model with the default rules.
        held_out: The held-out images of the target.

    Returns:
        The calibrated model, or `model` if there is no target. Where the target cannot be met, it labels nothing.
    """
    stored = model.catalog.calibration
    if stored is None:
        return model
    rates = {stored.target.parameter: stored.target.value}
    if held_out.pending_count:
        text = "The calibration is refitted when the bundle is next loaded, from the stored crops of its images."
        warning = Message("calibration_pending", text, {"count": held_out.pending_count})
        status = CalibrationStatus("pending", rates, unusable_domains=tuple(model.domains), warnings=(warning,))
        return model.apply_calibration(model.scorer, status)

    lost_text = (
        f"It cannot use {format_count(held_out.lost_count, 'held-out image')} with no stored crop and an embedding "
        "from another encoder or other prompts."
    )
    lost_warning = Message("calibration_images_lost", lost_text, {"count": held_out.lost_count})
    if model.scorer.head is None or not held_out.images:
        if model.scorer.head is None:
            cause = Message("no_classes", "There is no class.")
        elif held_out.lost_count:
            cause = lost_warning
        else:
            cause = Message("no_held_out_images", "All its held-out images were purged or added as examples.")
        warning = describe_unusable_calibration(cause, model.domains)
        status = CalibrationStatus(
            "unusable", rates, coverage=0.0, unusable_domains=tuple(model.domains), warnings=(warning,)
        )
        return model.apply_calibration(model.scorer, status)

    target = CalibrationTarget(**rates)
    fit = _fit_target(model, held_out.images, target)
    if min_confidence := model.catalog.min_confidence:
        rules = {
            domain: override_rule(rule, min_confidence=max(rule.min_confidence, min_confidence))
            for domain, rule in fit.scorer.rules.items()
        }
        fit.scorer = fit.scorer.replace_rules(rules)
    status = _describe_fit(fit, held_out.images, target)
    if held_out.lost_count:
        lost_warning = replace(lost_warning, text=f"The calibration is incomplete. {lost_text}")
        status = replace(status, warnings=(*status.warnings, lost_warning))
    return model.apply_calibration(fit.scorer, status)


def describe_contents(store: Store, model: Model) -> Contents:
    """Return the contents of `store`, with the status and the warnings of the calibration of its `model`."""
    contents = store.get_contents()
    status = model.calibration_status
    if status is None or contents.calibration is None:
        return contents
    warnings = tuple(dict.fromkeys((*status.warnings, *contents.warnings)))
    return replace(contents, calibration=status.status, calibration_details=status, warnings=warnings)


def judge_class_coverages(model: Model) -> dict[str, bool]:
    """Return whether each class needs more examples, for the classes that a precision target of `model` measures."""
    status = model.calibration_status
    # Under the other targets, a class's coverage does not show how well the class is learned.
    if status is None or status.status != "current" or "min_precision" not in status.target:
        return {}
    return {label: coverage < _MIN_CLASS_COVERAGE for label, coverage in status.class_coverages.items()}


def _fit_target(model: Model, images: Sequence[HeldOutImage], target: CalibrationTarget) -> _Fit:
    """Fit the rule of every domain, starting from the default rules whatever rules `model` has."""
    scorer = model.scorer
    if scorer.rules is not scorer.default_rules:
        scorer = scorer.replace_rules(scorer.default_rules)
    domains = np.array([image.domain for image in images], object)
    calibration_set = _score_images(model, scorer, images)
    # The extra prototypes depend on the thresholds, so the fit is repeated until the scores stop changing.
    iteration_count = 0
    while True:
        fit = _fit_domains(scorer, calibration_set, domains, target)
        if fit.scorer.thresholds != scorer.thresholds:
            fit.calibration_set = _score_images(model, fit.scorer, images)
        iteration_count += 1
        if fit.calibration_set.scores == calibration_set.scores or iteration_count == _MAX_ITERATIONS:
            return fit
        scorer = fit.scorer
        calibration_set = fit.calibration_set


def _fit_domains(
    scorer: Scorer, calibration_set: CalibrationSet, domains: np.ndarray, target: CalibrationTarget
) -> _Fit:
    """Fit each domain to its own images, or to all images if it has too few."""
    fit = _Fit(scorer, calibration_set, domains)
    is_relevant = calibration_set.is_known if target.false_accepts is None else ~calibration_set.is_known
    rules = dict(scorer.default_rules)
    warnings: dict[str, Message] = {}
    for domain, default_rule in scorer.default_rules.items():
        is_in_domain = domains == domain
        result = None
        try:
            if is_in_domain.all() or (is_in_domain & is_relevant).sum() >= _MIN_DOMAIN_IMAGES:
                own_set = calibration_set.select_images(is_in_domain)
                try:
                    result = fit_rule(target, own_set, own_set.refit_confidence(default_rule))
                except DataError as error:
                    # The images of other domains can make up for a small sample, but must not hide errors.
                    if is_in_domain.all() or error.code == "too_many_wrong_predictions":
                        raise
            if result is None:
                result = _fit_pooled_rule(scorer.default_rules, domain, calibration_set, domains, target)
                fit.pooled_domains.append(domain)
        except DataError as error:
            fit.errors[domain] = error
            continue
        rules[domain], rule_warnings = result
        warnings = {warning.code: warning for warning in rule_warnings} | warnings
    fit.scorer = scorer.replace_rules(rules)
    fit.warnings = list(warnings.values())
    return fit


def _fit_pooled_rule(
    default_rules: Mapping[str, RejectionRule],
    domain: str,
    calibration_set: CalibrationSet,
    domains: np.ndarray,
    target: CalibrationTarget,
) -> tuple[RejectionRule, list[Message]]:
    """Fit the rule of `domain` to all images. Its threshold differs from theirs as much as the default ones do."""
    default_rule = default_rules[domain]
    rule, warnings = fit_rule(target, calibration_set, calibration_set.refit_confidence(default_rule))
    if rule.threshold != default_rule.threshold:
        offset = default_rule.threshold - float(np.median([default_rules[name].threshold for name in domains]))
        rule = override_rule(rule, rule.threshold + offset)
    return rule, warnings


def _score_images(model: Model, scorer: Scorer, images: Sequence[HeldOutImage]) -> CalibrationSet:
    """Score `images` with `scorer`, and rank the candidates with the ranker of `model` if it has one."""
    assert scorer.head is not None
    embeddings = np.array([image.embedding for image in images])
    keys = np.array([image.key for image in images])
    scores = scorer.score_embeddings(embeddings, [image.domain for image in images], keys)
    head_labels = np.array([image_scores.candidates[0].label for image_scores in scores], object)
    labels = head_labels.copy()
    if model.ranker:
        for index, image in enumerate(images):
            prediction = scorer.decide_label(scores[index], image.domain)
            labels[index] = model.ranker.rerank_candidates(prediction, image.ranker_input).candidates[0].label
    true_labels = np.array([image.label for image in images], object)
    is_known = np.array([label in scorer.head.class_indices for label in true_labels])
    return CalibrationSet(scores, is_known, np.equal(labels, true_labels), np.not_equal(labels, head_labels))


def _describe_fit(fit: _Fit, images: Sequence[HeldOutImage], target: CalibrationTarget) -> CalibrationStatus:
    """Measure `fit` on its `images`, and list what they do not verify."""
    head = fit.scorer.head
    assert head is not None
    is_answered = fit.compute_answered_mask()
    indices_by_label = group_indices(image.label for image in images)
    unverified_labels = sorted(set(head.labels) - indices_by_label.keys())
    parameter, value = target.get_parameter()
    warnings = []
    if fit.errors:
        cause = next(iter(fit.errors.values())).to_message()
        warnings.append(describe_unusable_calibration(cause, list(fit.errors), len(fit.errors) < len(fit.scorer.rules)))
    if unverified_labels:
        text = (
            f"No held-out image shows {format_names(unverified_labels, 3)}, so {parameter}={value:g} is not verified "
            "for those classes. Run cil calibrate with images of every class."
        )
        warnings.append(Message("classes_not_calibrated", text, {"labels": unverified_labels}))
    if fit.pooled_domains:
        text = (
            f"Too few held-out images are in domain {format_names(fit.pooled_domains, 3)}, so {parameter}={value:g} "
            "is not verified there. Run cil calibrate with images of every domain."
        )
        warnings.append(Message("domains_not_calibrated", text, {"domains": fit.pooled_domains}))
    return CalibrationStatus(
        status="unusable" if fit.errors else "current",
        target={parameter: value},
        images=len(images),
        coverage=float(is_answered.mean()),
        precision=float(fit.calibration_set.is_correct[is_answered].mean()) if is_answered.any() else None,
        class_coverages={
            label: float(is_answered[indices_by_label[label]].mean())
            for label in head.labels
            if label in indices_by_label
        },
        unverified_classes=tuple(unverified_labels),
        unverified_domains=tuple(fit.pooled_domains),
        unusable_domains=tuple(fit.errors),
        warnings=tuple(warnings),
    )


def _make_no_images_error(loader: HeldOutLoader) -> DataError:
    if loader.skipped_count:
        cause = "Every image is a stored example."
    elif loader.errors:
        cause = loader.errors[0].text
    else:
        cause = "There are no images."
    return DataError(
        f"{cause} Calibrate on images that were held out.",
        code="no_held_out_images",
        skipped_count=loader.skipped_count,
        unreadable_count=len(loader.errors),
    )
