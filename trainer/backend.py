"""The encoder in torch, as one of the runtime's back ends."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from ..models.base import ImageEncoder
from ..models.vit import ViT
from ..runtime.backends.base import Backend, Outputs
from ..runtime.backends.cuda import build_idle_gpu_warning, is_gpu_present
from ..runtime.common.concurrency import limit_cpu_count
from ..runtime.errors import BackendError, DataError, log_warning

_GPU_BATCH_SIZE = 128
_CPU_BATCH_SIZE = 32


class TorchBackend(Backend[Tensor]):
    """Runs an encoder for embedding and for training.

    Args:
        model: The encoder. It is moved to the device.
        device: A torch device, or "auto" for CUDA if it is available.
        precision: "fp32", "bf16" or "fp16". By default, the fastest that the device supports.

    Attributes:
        model: The encoder.
        device: The torch device.

    Raises:
        BackendError: `device` is invalid or is not available.
    """

    name = "torch"

    def __init__(self, model: ImageEncoder, device: str = "auto", precision: str | None = None) -> None:
        super().__init__(model.config.width if isinstance(model, ViT) else None)
        default_device = "cuda" if device == "auto" and torch.cuda.is_available() else "cpu"
        try:
            self.device = torch.device(default_device if device == "auto" else device)
            self.model = model.to(self.device)
        except (RuntimeError, AssertionError) as error:
            cause = str(error).splitlines()[0]
            raise BackendError(
                f"Device {device!r} cannot be used: {cause}", code="device_unavailable", device=device, cause=cause
            ) from error
        if device == "auto" and self.device.type == "cpu" and is_gpu_present():
            log_warning(build_idle_gpu_warning())
        self.precision = precision or select_precision(self.device)
        self.batch_size = _GPU_BATCH_SIZE if self.device.type == "cuda" else _CPU_BATCH_SIZE

    @property
    def vit(self) -> ViT:
        """The encoder, for code that uses prompts and therefore runs only on a ViT."""
        assert isinstance(self.model, ViT)
        return self.model

    def enable_autocast(self) -> AbstractContextManager[object]:
        """Return the context manager within which operations use this back end's precision."""
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32")

    def to_tensor(self, array: np.ndarray) -> Tensor:
        """Return a copy of `array` on the device."""
        return torch.tensor(array, device=self.device)

    def _run_encoder_batch(self, pixels: np.ndarray) -> Outputs:
        with torch.inference_mode(), self.enable_autocast():
            keys, embeddings = self.model.encode(self.to_tensor(pixels[self._pad_indices(len(pixels))]))
        return {"key": keys[: len(pixels)].cpu().numpy(), "embedding": embeddings[: len(pixels)].cpu().numpy()}

    def _run_stem_batch(self, pixels: np.ndarray, prompts: np.ndarray) -> tuple[Tensor, np.ndarray]:
        indices = self._pad_indices(len(pixels))
        with torch.inference_mode(), self.enable_autocast():
            tokens, keys = self.vit.run_stem(self.to_tensor(pixels[indices]), self.to_tensor(prompts[indices]))
        return tokens, keys[: len(pixels)].cpu().numpy()

    def _run_tail_batch(self, tokens: Tensor, row_indices: list[int], prompts: np.ndarray) -> Outputs:
        indices = self._pad_indices(len(row_indices))
        with torch.inference_mode(), self.enable_autocast():
            selected_tokens = tokens[[row_indices[index] for index in indices]]
            outputs = self.vit.run_tail(selected_tokens, self.to_tensor(prompts[indices]))
        return {"embedding": outputs[: len(row_indices)].cpu().numpy()}

    def _pad_indices(self, row_count: int) -> list[int]:
        """Return `range(row_count)`, repeated to fill a batch unless the precision is fp32.

        The choice of kernel, and so the rounding, depends on the batch size. With full batches, an image's result is
        independent of the other images.
        """
        padded_count = row_count if self.precision == "fp32" else self.batch_size
        return [index % row_count for index in range(padded_count)]


def select_precision(device: torch.device) -> str:
    """Return the fastest precision that `device` supports natively: "bf16", "fp16" or "fp32"."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions bf16 is emulated, which is slower than fp32.
    has_native_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16" if has_native_bf16 else "fp32"


def normalize_output_tensor(outputs: Tensor, output_widths: Sequence[int]) -> Tensor:
    """Compute unit embeddings as the runtime's `normalize_outputs` does, with gradients.

    Args:
        outputs: The encoder's concatenated outputs, [batch, embedding_width].
        output_widths: The width of each output.

    Returns:
        Unit vectors of the same shape, in which each output has the same norm.
    """
    unit_outputs = [functional.normalize(output) for output in outputs.split(list(output_widths), dim=1)]
    return functional.normalize(torch.cat(unit_outputs, dim=1))


@contextmanager
def limit_threads(threads: int | None) -> Iterator[None]:
    """Limit the CPU threads of torch, of BLAS and of image decoding within the block, and restore them afterwards.

    Args:
        threads: The maximum for each of the three, or None to change nothing.

    Raises:
        DataError: `threads` is not a positive integer.
    """
    if threads is None:
        yield
        return
    if not isinstance(threads, int) or threads < 1:
        raise DataError(
            f"threads must be a positive integer, not {threads!r}.", code="thread_count_invalid", threads=repr(threads)
        )
    original_count = torch.get_num_threads()
    try:
        with limit_cpu_count(threads), threadpool_limits(threads, user_api="blas"):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(original_count)
