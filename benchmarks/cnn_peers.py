"""The CNNs' peers: timm models with a linear head, fine-tuned on grocery with `--adapt`'s augmentation."""

import time

import numpy as np
import timm
import torch
from common import compute_label_accuracy, get_examples, print_metrics, run_dataset_benchmark
from peers import CNN_PEERS
from PIL import Image

from cil.runtime.common.allocator import retain_free_memory
from cil.runtime.images.preprocessing import resize_image
from cil.trainer.augmentation import crop_images, draw_crop, vary_lighting
from cil.trainer.training_images import compute_stored_side

BATCH_SIZE = 32
LEARNING_RATE = 1e-3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_images(classes, side):
    """Return the labels of the images in `classes`, and the images as uint8 [count, side, side, 3] on `DEVICE`."""
    examples = get_examples(classes)
    arrays = []
    for path, _, _ in examples:
        with Image.open(path) as image:
            arrays.append(np.asarray(resize_image(image.convert("RGB"), (side, side))))
    return [label for _, _, label in examples], torch.from_numpy(np.stack(arrays)).to(DEVICE)


def compute_logits(model, pixels):
    """Return the logits of `model` for `pixels`, [batch, size, size, 3] from 0 to 255."""
    mean, std = (torch.tensor(model.pretrained_cfg[name], device=DEVICE) for name in ("mean", "std"))
    return model(((pixels / 255 - mean) / std).permute(0, 3, 1, 2))


@retain_free_memory()
def train_model(model, image_size, classes, epoch_count):
    """Fine-tune all the weights of `model` on all of `classes`."""
    labels, images = load_images(classes, compute_stored_side(image_size))
    targets = torch.tensor([list(classes).index(label) for label in labels], device=DEVICE)
    batches = [
        (epoch, batch) for epoch in range(epoch_count) for batch in torch.randperm(len(labels)).split(BATCH_SIZE)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=len(batches))
    for step, (epoch, batch) in enumerate(batches):
        crops = np.array([draw_crop(f"{index:x}", epoch) for index in batch.tolist()])
        pixels = crop_images(images[batch], torch.tensor(crops, device=DEVICE), image_size)
        logits = compute_logits(model, vary_lighting(pixels, [step], batch.tolist()))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, targets[batch], label_smoothing=0.1).backward()
        optimizer.step()
        scheduler.step()


def measure_grocery(context):
    """All of grocery, evaluated in fp32."""
    for name in context.arguments.peers or CNN_PEERS:
        model_name, image_size = CNN_PEERS[name]
        torch.manual_seed(0)
        model = timm.create_model(model_name, pretrained=True, num_classes=len(context.train)).to(DEVICE)
        start_time = time.process_time()
        train_model(model.train(), image_size, context.train, context.arguments.epochs)
        core_minutes = (time.process_time() - start_time) / 60
        labels, images = load_images(context.test, image_size)
        with torch.inference_mode():
            logits = torch.cat([compute_logits(model.eval(), batch) for batch in images.split(BATCH_SIZE)])
        predicted_labels = np.array(list(context.train))[logits.argmax(1).cpu()]
        print_metrics(name, accuracy=compute_label_accuracy(labels, predicted_labels), core_minutes=core_minutes)


def add_arguments(parser):
    """Add this script's options to `parser`."""
    parser.add_argument("--peer", dest="peers", action="append", choices=CNN_PEERS, help="repeatable; default: all")
    parser.add_argument("--epochs", type=int, default=20, help="default: %(default)s")


if __name__ == "__main__":
    run_dataset_benchmark(__doc__, [measure_grocery], add_arguments, has_encoder_option=False)
