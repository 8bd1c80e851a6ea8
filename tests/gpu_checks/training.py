"""The checks of training on a GPU, with seeded random weights. This module needs the `train` extra."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import safetensors.torch
import timm
import torch
from torch.nn import functional

from cil.export import export
from cil.models.encoders import get_encoder_entry
from cil.runtime.store.embedding_spec import split_encoder_name
from cil.trainer import train
from cil.trainer.backend import TorchBackend
from cil.trainer.run import Run
from support.images import LABELS, make_image

from .report import SkippedError, require_below

MAX_AUTOCAST_DISTANCE = 0.01  # The cosine distance of bf16 or fp16 outputs from fp32.
MAX_GRADIENT_DISTANCE = 0.05
MAX_DISAGREEMENT = 0.1  # The fraction of images with another best label. Random weights give some near ties.
_NIGHT_BRIGHTNESS = 0.5
_VALIDATION_GATES = (
    "prompt_tuning.should_try_prompts",
    "prompt_tuning.should_keep_prompts",
    "fine_tuning.should_try_adapter",
    "fine_tuning.should_keep_adapter",
)


def make_triples(indices, brightness=1.0):
    return [(make_image(label, index, brightness), None, label) for label in LABELS for index in indices]


def compute_cosine_distance(actual, expected):
    """Return the largest cosine distance between corresponding rows."""
    similarities = functional.cosine_similarity(torch.as_tensor(actual).double(), torch.as_tensor(expected).double())
    return float(1 - similarities.min())


@dataclass
class EncoderChecks:
    """The checks of the encoder `name` on the torch `device`, which keep their files in `directory`."""

    name: str
    directory: Path
    device: str

    @property
    def architecture(self):
        return get_encoder_entry(self.name).source.model

    def write_weights(self):
        """Write the random weights, and train the run that the GPU's results are compared with."""
        torch.manual_seed(0)
        model = timm.create_model(self.architecture)
        if any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()):
            # Without fitted running statistics, the activations of a random CNN vanish.
            images = torch.tensor(self._make_pixels(128, range(8))).permute(0, 3, 1, 2)
            torch.optim.swa_utils.update_bn([(images / 255 - 0.45) / 0.22], model)
        self.directory.mkdir()
        safetensors.torch.save_file(model.state_dict(), self.directory / "weights.safetensors")
        self._train_run("reference", make_triples(range(8)), device="cpu", domain="day")

    def check_training(self):
        self._require_device()
        return self._compare_with_cpu(self._train_run("run", make_triples(range(8)), domain="day"), "reference")

    def check_prompts(self):
        """Add a domain with prompts to the reference run, so that its bundle has prompts too."""
        self._require_device()
        night_triples = make_triples(range(10, 18), _NIGHT_BRIGHTNESS)
        run = self._train_run("reference", night_triples, domain="night", settings={"epochs": 2})
        prompts = run.build_model().prompts["night"]

        def embed_with_prompts(model, pixels, tensors):
            return model.run_tail(model.run_stem(pixels)[0], tensors["prompts"].expand(len(pixels), -1, -1))

        gradients = self._compare_gradients(run, {"prompts": prompts}, embed_with_prompts)
        return f"{gradients}, {self._compare_with_cpu(run, 'reference', _NIGHT_BRIGHTNESS)}"

    def check_adapting(self):
        self._require_device()
        reference = Run(self.directory / "reference")
        run = self._train_run("adapted", make_triples(range(10)), adapt=True, settings={"epochs": 2, "batch": 8})
        frozen_model = reference.load_encoder().model
        pairs = zip(frozen_model.parameters(), run.load_encoder().model.parameters(), strict=True)
        assert not all(frozen.equal(adapted) for frozen, adapted in pairs), "adapting changed no weight"
        gradients = self._compare_gradients(
            reference, frozen_model.create_adapter(0), lambda model, *arguments: model.run_with_adapter(*arguments)
        )
        return f"{gradients}, {self._compare_with_cpu(run, 'adapted')}"

    def export_bundle(self):
        export(self.directory / "reference", self.directory / "bundle", precisions=("fp16", "fp32"))
        return self.directory / "bundle"

    def time_plain_torch(self, report):
        size = Run(self.directory / "reference").spec.image_size
        time_timm_model(report, split_encoder_name(self.name)[0], self.architecture, size, self.device)

    def _require_device(self):
        if self.device == "cuda" and not torch.cuda.is_available():
            raise SkippedError(f"torch {torch.__version__} cannot use the GPU.")

    def _train_run(self, run_name, triples, **options):
        """Train a run that keeps its prompts and its adapter, although they cannot help random weights."""
        path = self.directory / run_name
        options = {
            "encoder": self.name,
            "weights": self.directory / "weights.safetensors",
            "device": self.device,
        } | options
        with ExitStack() as patches:
            for gate in _VALIDATION_GATES:
                patches.enter_context(patch(f"cil.trainer.{gate}", return_value=True))
            train(triples, path, **options)
        return Run(path)

    @staticmethod
    def _make_pixels(size, indices, brightness=1.0):
        return np.array([make_image(label, index, brightness, size) for label in LABELS for index in indices])

    def _compare_with_cpu(self, run, cpu_run_name, brightness=1.0):
        """Classify new images with `run` on the GPU, and with the run `cpu_run_name` on the CPU in fp32."""
        cpu_run = Run(self.directory / cpu_run_name)
        pixels = self._make_pixels(run.spec.image_size, range(30, 34), brightness)
        embeddings = []
        labels = []
        for each_run, device, precision in ((run, self.device, None), (cpu_run, "cpu", "fp32")):
            model = each_run.build_model()
            batch = model.embed_pixels(TorchBackend(each_run.load_encoder().model, device, precision), pixels)
            embeddings.append(batch.embeddings)
            predictions = model.decide_labels(batch, model.score_embeddings(batch))
            labels.append([prediction.candidates[0].label for prediction in predictions])
        distance = require_below("cosine distance", compute_cosine_distance(*embeddings), MAX_AUTOCAST_DISTANCE)
        disagreement = np.mean(np.array(labels[0]) != np.array(labels[1]))
        return f"{distance}, {require_below('fraction of other labels', disagreement, MAX_DISAGREEMENT)}"

    def _compare_gradients(self, run, arrays, embed_pixels):
        """Compare the fp32 gradients of `embed_pixels(model, pixels, tensors)` with respect to `arrays`."""
        cpu_model = run.load_encoder().model
        buffer_names = dict(cpu_model.named_buffers()).keys()
        pixels = torch.tensor(self._make_pixels(run.spec.image_size, range(2)))
        targets = torch.randn(len(pixels), run.spec.embedding_width, generator=torch.Generator().manual_seed(0))
        gradients = []
        for device in (self.device, "cpu"):
            tensors = {
                name: torch.tensor(array, device=device, requires_grad=name not in buffer_names)
                for name, array in arrays.items()
            }
            embeddings = embed_pixels(copy.deepcopy(cpu_model).to(device), pixels.to(device), tensors)
            (functional.normalize(embeddings) * targets.to(device)).sum().backward()
            gradients.append(
                torch.cat([item.grad.flatten().cpu() for item in tensors.values() if item.grad is not None])
            )
        distance = compute_cosine_distance(gradients[0][None], gradients[1][None])
        return require_below("Gradients' cosine distance", distance, MAX_GRADIENT_DISTANCE)


def time_timm_model(report, title, architecture, image_size, device):
    """Time timm's own `architecture` in eager FP16, from uint8 pixels on the host to its output on the host."""
    model = timm.create_model(architecture).eval().to(device, torch.float16, memory_format=torch.channels_last)

    @torch.inference_mode()
    def run_batch(pixels):
        return model(pixels.to(device).permute(0, 3, 1, 2).half() / 255).cpu()

    batches = [torch.zeros(batch_size, image_size, image_size, 3, dtype=torch.uint8) for batch_size in (1, 16)]
    report.time_calls(f"{title}, plain torch", [partial(run_batch, batch) for batch in batches])
