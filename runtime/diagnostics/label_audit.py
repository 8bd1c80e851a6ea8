"""The label audit, which ranks the stored examples by their label error score."""

import os
from dataclasses import dataclass

from ..classifier import Classifier
from ..common.formatting import format_count
from ..errors import DataError, Message
from ..learning.leave_one_out import LeaveOneOutReport, evaluate_all_examples
from ..learning.model import ModelSnapshot
from ..learning.model_cache import ModelCache
from ..learning.tables import MissingVectorsError
from ..results import AuditedExample, ResultWithWarnings
from ..store.run import RunStore


@dataclass(frozen=True)
class Audit(ResultWithWarnings):
    """The result of a label audit.

    Attributes:
        examples: The audited examples, in descending order of label error score.
    """

    examples: list[AuditedExample]


def audit(target: Classifier | str | os.PathLike[str]) -> Audit:
    """Find mislabeled examples by leave-one-out cross-validation. The encoder is not run.

    Args:
        target: A classifier, or the path of a run.

    Returns:
        Every example of the run or the state, and the examples whose embedding the bundle contains.

    Raises:
        StateError: The run or the state cannot be read.
        DataError: Another process purged examples during the audit.
    """
    model = target.refresh_model() if isinstance(target, Classifier) else ModelCache(RunStore(target)).model
    return audit_model(model)


def audit_model(model: ModelSnapshot) -> Audit:
    """Audit the examples of a model.

    Args:
        model: The model of a run, or of a bundle with its state.

    Returns:
        The audited examples, with warnings about those that could not be checked.

    Raises:
        DataError: Another process has purged examples since `model` was built.
    """
    if model.scorer.head is None:
        return Audit(
            [], warnings=(Message("nothing_to_audit", "There are no classes yet, so there is no label to check."),)
        )
    _, examples = score_examples(model)
    return Audit(examples, warnings=tuple(_get_audit_warnings(model, examples)))


def score_examples(model: ModelSnapshot) -> tuple[LeaveOneOutReport, list[AuditedExample]]:
    """Compute the leave-one-out report on all examples, and check their labels.

    Args:
        model: A model that has at least one class.

    Returns:
        The report, and its examples in descending order of label error score.

    Raises:
        DataError: Another process has purged examples since `model` was built.
    """
    try:
        report = evaluate_all_examples(model)
    except MissingVectorsError as error:
        raise DataError(
            "Another process purged examples during the audit. Run it again.", code="purged_during_audit"
        ) from error
    file_names = {example_hash: example.name for example_hash, example in model.catalog.examples.items()}
    return report, report.audit_labels(file_names)


def _get_audit_warnings(model: ModelSnapshot, examples: list[AuditedExample]) -> list[Message]:
    warnings = []
    own_hashes = {example.hash for example in model.catalog.own_examples}
    if not own_hashes.issuperset(model.statistics.sample.hashes):
        unchecked_count = max(0, int(model.statistics.groups.counts.sum()) - len(examples))
        text = "A bundle does not contain the file names of its examples"
        if unchecked_count:
            text += f", nor the embeddings of {unchecked_count:,} of them, which were not checked"
        text += ". To find and correct those examples, run cil audit on the bundle's run."
        warnings.append(Message("bundle_examples_unnamed", text, {"unchecked_count": unchecked_count}))

    unscored_count = sum(example.doubt is None for example in examples)
    if unscored_count:
        text = (
            f"{format_count(unscored_count, 'example')} cannot be checked, "
            "because the class has no other distinct example to compare with."
        )
        warnings.append(Message("examples_not_auditable", text, {"count": unscored_count}))

    inactive_count = len(model.inactive_hashes)
    if inactive_count:
        text = f"Skipped {format_count(inactive_count, 'example')} with no embedding for this bundle yet."
        warnings.append(Message("inactive_examples_skipped", text, {"count": inactive_count}))
    return warnings
