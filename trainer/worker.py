"""The main loop of every rank but 0 under torchrun. A worker never opens the run."""

import platform
from pathlib import Path

from ..models.encoders import WeightsMismatchError, restore_encoder
from ..runtime.errors import CilError, EncoderError
from ..runtime.store.embedding_spec import EmbeddingSpec
from .adapter_training import train_adapter
from .backend import TorchBackend, limit_threads
from .baselines.sprompts import train_image_prompts, train_language_prompts
from .distributed import DistributedError, Job, ProcessGroup
from .embedding import embed_shard
from .prompt_tuning import train_prompts
from .teacher import embed_crops

JOBS = {
    function.__name__: function
    for function in (
        embed_shard,
        train_prompts,
        train_adapter,
        embed_crops,
        train_image_prompts,
        train_language_prompts,
    )
}


def run_worker(process_group: ProcessGroup, threads: int | None = None) -> None:
    """Run this rank's shard of each job, until rank 0 has finished.

    Args:
        process_group: The group from `join_process_group`.
        threads: The maximum number of CPU threads.

    Raises:
        DistributedError: A job fails on this rank. The message names the rank and the host.
    """
    backends: dict[EmbeddingSpec, TorchBackend] = {}  # At most one, so that only one encoder is in memory.
    try:
        with limit_threads(threads):
            for job in process_group.receive_jobs():
                weights = Path(job.weights) if job.weights else None
                if job.spec not in backends:
                    backends.clear()
                    backends[job.spec] = _load_backend(job, weights)
                JOBS[job.name](backends[job.spec], process_group.bind_encoder(job.spec, weights), **job.arguments)
    except CilError as error:
        host = platform.node()
        raise DistributedError(
            f"Rank {process_group.rank}, on {host}: {error}",
            code="rank_failed",
            rank=process_group.rank,
            host=host,
            cause_code=error.code,
        ) from error


def _load_backend(job: Job, weights: Path | None) -> TorchBackend:
    try:
        encoder = restore_encoder(job.spec, weights, job.adapter)
    except WeightsMismatchError as error:
        raise EncoderError(
            f"The weights of {job.spec.encoder} differ from those of rank 0. Give every host the same file.",
            code="rank_weights_differ",
            encoder=job.spec.encoder,
        ) from error
    return TorchBackend(encoder.model, job.device, job.precision)
