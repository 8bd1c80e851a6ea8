"""The usual alternative: timm's ResNet-18, fine-tuned on the tasks of accuracy.py."""

import time

import numpy as np
import timm
import torch
from common import compute_label_accuracy, get_examples, print_metrics, run_dataset_benchmark
from PIL import Image
from torchvision.transforms import v2

from cil.runtime.common.allocator import retain_free_memory
from cil.trainer.backend import select_precision

MODEL_NAME = "resnet18.a1_in1k"
IMAGE_SIZE = 224
BATCH_SIZE = 16
LEARNING_RATE = 1e-3
FEW_SHOT_EPOCHS = 25
FEW_SHOT_STEP_RANGE = (96, 256)
FULL_DATA_EPOCHS = 10
AUGMENTATION = v2.Compose([v2.RandomAffine(20), v2.RandomResizedCrop(IMAGE_SIZE, (0.5, 1)), v2.ColorJitter(0.25, 0.25)])


def load_tensors(classes):
    """Return the labels of the images in `classes`, and the images as uint8 [count, 3, size, size]."""
    examples = get_examples(classes)
    arrays = []
    for path, _, _ in examples:
        with Image.open(path) as image:
            arrays.append(np.asarray(image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)))
    return [label for _, _, label in examples], torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)


def compute_logits(model, images):
    """Return the float32 logits of `model` for uint8 `images`, computed in bf16 if the CPU supports it."""
    inputs = v2.functional.normalize(images / 255, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    with torch.autocast("cpu", torch.bfloat16, enabled=select_precision(torch.device("cpu")) == "bf16"):
        return model(inputs.contiguous(memory_format=torch.channels_last)).float()


@retain_free_memory()
def train_model(model, classes, step_count):
    """Fine-tune all the weights of `model` on `classes` for `step_count` steps."""
    labels, images = load_tensors(classes)
    class_names = list(classes)
    targets = torch.tensor([class_names.index(label) for label in labels])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=step_count)
    epoch_count = step_count * BATCH_SIZE // len(labels) + 1
    indices = torch.cat([torch.randperm(len(labels)) for _ in range(epoch_count)])
    for batch_indices in indices.split(BATCH_SIZE)[:step_count]:
        logits = compute_logits(model, torch.stack([AUGMENTATION(image) for image in images[batch_indices]]))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, targets[batch_indices], label_smoothing=0.1).backward()
        optimizer.step()
        scheduler.step()


def train_and_evaluate(context, name, train, test, step_count, balanced=False):
    """Fine-tune a ResNet-18 on `train`, and print its accuracy on `test` and its CPU time under `name`."""
    torch.manual_seed(0)
    model = timm.create_model(MODEL_NAME, pretrained=True, num_classes=len(train))
    start_time = time.process_time()
    step_count = min(step_count, context.arguments.max_steps or step_count)
    train_model(model.to(memory_format=torch.channels_last).train(), train, step_count)
    core_seconds = time.process_time() - start_time

    labels, images = load_tensors(test)
    model.eval()
    with torch.inference_mode():
        class_indices = torch.cat([compute_logits(model, batch).argmax(1) for batch in images.split(BATCH_SIZE)])
    class_names = list(train)
    predicted_labels = [class_names[index] for index in class_indices]
    print_metrics(name, accuracy=compute_label_accuracy(labels, predicted_labels, balanced), core_seconds=core_seconds)


def count_steps(classes, epoch_count):
    """Return the number of optimizer steps in `epoch_count` passes over `classes`."""
    return max(epoch_count * sum(map(len, classes.values())) // BATCH_SIZE, 1)


def measure_few_shot(context):
    """The few-shot tasks, on the first sample of training images."""
    for task in context.iterate_few_shot_tasks():
        train = task.train_samples[0]
        step_count = int(np.clip(count_steps(train, FEW_SHOT_EPOCHS), *FEW_SHOT_STEP_RANGE))
        train_and_evaluate(context, task.name, train, task.test, step_count, task.balanced)


def measure_full_data(context):
    """All of grocery."""
    step_count = count_steps(context.train, FULL_DATA_EPOCHS)
    train_and_evaluate(context, "grocery, all images", context.train, context.test, step_count)


def add_arguments(parser):
    """Add this script's options to `parser`."""
    parser.add_argument("--max-steps", type=int, help="limit the optimizer steps of each task")


if __name__ == "__main__":
    run_dataset_benchmark(__doc__, [measure_few_shot, measure_full_data], add_arguments)
