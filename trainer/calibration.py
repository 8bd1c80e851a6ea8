"""Calibrating a run on the host. Its bundles carry the target and the embeddings of the held-out images."""

import os
from pathlib import Path

from ..runtime.datasets.discovery import LabeledData
from ..runtime.errors import require_extra
from ..runtime.learning.calibration import calibrate_store
from ..runtime.results import Calibration
from ..runtime.scoring.risk_control import CalibrationTarget
from .run import Run, lock_run


def calibrate(
    run: str | os.PathLike[str],
    data: LabeledData,
    *,
    accept: float | None = None,
    false_accepts: float | None = None,
    min_precision: float | None = None,
    weights: str | os.PathLike[str] | None = None,
    device: str = "auto",
    dry_run: bool = False,
    progress: bool = False,
) -> Calibration:
    """Store a target and held-out labeled images in a run. Give at most one target; the default is `accept=0.95`.

    Every later export includes them, and a device refits its rejection rule to them after each change.

    Args:
        run: The run's directory.
        data: The path of a data set, or (image, box, label) triples. The run's own examples are skipped.
        accept: The fraction of the images of known classes that must get a label.
        false_accepts: The maximum fraction of the images of unknown classes that may get a label.
        min_precision: The minimum fraction of the labels that must be correct.
        weights: The new location of the encoder's weights file, if it has moved.
        device: A torch device, or "auto" for CUDA if it is available.
        dry_run: Whether to return the result without storing it.
        progress: Whether to show a progress bar.

    Returns:
        The chosen operating point, the alternatives, and any warnings.

    Raises:
        DataError: The target is invalid, the run has no class, or the images cannot verify the target.
        StateError: `run` is not a run, or is being trained.
        EncoderError: The encoder cannot be loaded.
        MissingExtraError: The `train` extra is not installed.
    """
    target = CalibrationTarget(accept, false_accepts, min_precision)
    opened_run = Run(run)
    with require_extra("train"):
        from .backend import TorchBackend
    with lock_run(opened_run.path):
        backend = TorchBackend(opened_run.load_encoder(Path(weights) if weights else None).model, device)
        store = None if dry_run else opened_run
        return calibrate_store(store, opened_run.build_model(), backend, data, target, progress=progress)
