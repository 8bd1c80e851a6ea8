"""Writes the stored data of a release: `PYTHONPATH=tests python -m support.released_formats tests/formats/NAME`.

Run it once, with the code that releases the format. The existing directories depend on the encoder and the images
here, so those must not change. They come from `RandomState`, whose stream numpy keeps stable.
"""

import json
import os
import shutil
import sys
import tempfile
import zlib
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import safetensors.numpy
from PIL import Image

from cil.runtime import Classifier
from cil.runtime.store.run import RunStore

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
ENCODER = "local-dir:encoder"  # The path is relative, so that no machine's path is stored.
PRECISIONS = ("int8", "fp16", "fp32")
LABELS = ("apple", "bean", "corn", "date", "egg")
NIGHT_BRIGHTNESS = 0.4
_ENCODER_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 16, "patch_size": 4, "width": 24, "head_width": 12, "layers": 2, "mlp_ratio": 1},
    "text_cfg": {"width": 4, "heads": 1, "layers": 1, "vocab_size": 4},
}


def generate_normal_array(name, shape):
    """Return a float32 array of `shape` from the standard normal distribution, seeded by `name`."""
    return np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)


def write_encoder():
    """Write the tiny CLIP that `ENCODER` names into the working directory."""
    import open_clip

    def generate_weight(name, shape):
        if len(shape) < 2:
            return np.full(shape, name.endswith("weight"), np.float32)
        return generate_normal_array(name, shape) / np.float32(1 if "positional" in name else 4)

    Path("encoder").mkdir()
    Path("encoder/open_clip_config.json").write_text(json.dumps({"model_cfg": _ENCODER_CONFIG}))
    state_dict = open_clip.CLIP(**_ENCODER_CONFIG).state_dict()
    weights = {name: generate_weight(name, tuple(tensor.shape)) for name, tensor in state_dict.items()}
    safetensors.numpy.save_file(weights, "encoder/open_clip_model.safetensors")


def make_images(label, indices, brightness=1.0):
    """Return a uint8 `[16, 16, 3]` image of `label` for each of `indices`."""
    pattern = 128 + 70 * generate_normal_array(label, (4, 4, 3))
    thumbnails = (pattern + 14 * generate_normal_array(f"{label}{index}", (4, 4, 3)) for index in indices)
    return [(pixels.clip(0, 255) * brightness).astype(np.uint8).repeat(4, 0).repeat(4, 1) for pixels in thumbnails]


def write_dataset(directory, labels, indices, brightness=1.0):
    """Write `directory/LABEL/INDEX.ppm` files, whose bytes depend on no compressor, and return `directory`."""
    for label in labels:
        Path(directory, label).mkdir(parents=True)
        for index, pixels in zip(indices, make_images(label, indices, brightness), strict=True):
            Image.fromarray(pixels).save(Path(directory, label, f"{index}.ppm"))
    return directory


def describe_store(store):
    """Return the contents, the examples and the history of `store`, as JSON values that do not depend on its path."""
    contents = asdict(store.get_contents())
    del contents["state"], contents["notes"], contents["warnings"]
    examples = [
        [example.hash, example.label, example.domain, example.name, example.correction, example.has_picture]
        for example in store.list_examples()
    ]
    history = [[change.id, change.time, change.device, change.undone] for change in store.get_history()]
    return json.loads(json.dumps({"contents": contents, "examples": examples, "history": history}))


def classify_probes(classifier):
    """Return the label, the domain, the best candidate and its score, for each of a fixed set of images."""
    probes = [make_images(label, [50])[0] for label in (*LABELS, "fig", "grape", "hazel", "wall")]
    probes += [make_images(label, [50], NIGHT_BRIGHTNESS)[0] for label in LABELS]
    return [
        [prediction.label, prediction.domain, prediction.candidates[0].label, round(prediction.score, 4)]
        for prediction in classifier.classify_many(probes)
    ]


def _make_held_out_triples(labels):
    """Return images of both domains. A few are mislabeled, so that `accept=1` sets thresholds far below the probes."""
    patterns = [(label, label, range(30, 42)) for label in labels]
    patterns += [(f"stone{index}", "corn", [0]) for index in range(4)]
    return [
        (image, None, label)
        for brightness in (1.0, NIGHT_BRIGHTNESS)
        for pattern, label, indices in patterns
        for image in make_images(pattern, indices, brightness)
    ]


def _write_runs():
    from cil.export import export
    from cil.trainer import calibrate, train

    train(write_dataset("day", LABELS, range(6)), "run", encoder=ENCODER, domain="day")
    with (  # The prompts are random rather than trained, and are kept regardless of their accuracy.
        patch("cil.trainer.prompt_tuning.tune_prompts", return_value=generate_normal_array("prompts", (2, 24))),
        patch("cil.trainer.prompt_tuning.should_keep_prompts", return_value=True),
    ):
        train(write_dataset("night", LABELS, range(10, 14), NIGHT_BRIGHTNESS), "run", domain="night")
    RunStore("run").change_name("apple", "äpfel")
    calibrate("run", _make_held_out_triples(["apple", "corn", "egg"]), accept=1)
    export("run", "bundle", precisions=PRECISIONS)
    train(write_dataset("few", LABELS[:3], range(3)), "naive-run", encoder=ENCODER, method="naive")
    export("naive-run", "naive-bundle", precisions=("fp32",))


def _write_state():
    with Classifier.load("bundle", "other.db", "cpu", precision="fp32", keep_pictures=False) as other:
        other.add("hazel", make_images("hazel", range(3)), domain="day")
    with Classifier.load("bundle", "state.db", "cpu", precision="fp32") as device:
        device.add("mistake", make_images("mistake", range(2)), domain="day")
        device.remove("mistake")
        device.purge()
        device.add("fig", make_images("fig", range(4)), domain="day")
        device.delete(device.examples("fig")[0].hash)
        assert device.add("egg", make_images("date", [40]), domain="day").corrections
        device.add_none(make_images("wall", range(2)))
        device.add("corn", make_images("corn", [20], NIGHT_BRIGHTNESS), domain="night")
        device.rename("bean", "豆")
        device.rename_domain("night", "cellar")
        device.remove("date")
        device.add("grape", make_images("grape", range(3)), domain="day")
        device.undo()
        device.merge("other.db")
        device.add("Fig", make_images("fig", [7]), domain="day")
        device.join("Fig", "fig")
        device.set_setting("camera/belt/layout", b"{}")
        device.keep_pictures = False  # The crops of so many images would double the size of the fixture.
        device.calibrate(_make_held_out_triples(["corn", "egg", "fig"]), accept=1)


def _collect_expected_results():
    expected = {run: describe_store(RunStore(run)) for run in ("run", "naive-run")}
    cases = [("bundle", state, precision) for state in ("none.db", "state.db") for precision in PRECISIONS]
    for bundle, state, precision in [*cases, ("naive-bundle", "none.db", "fp32")]:
        with Classifier.load(bundle, state, "cpu", precision=precision) as classifier:
            case = expected.setdefault(
                f"{bundle} {state}", {"listing": describe_store(classifier.store), "answers": {}}
            )
            case["answers"][precision] = classify_probes(classifier)
    return expected


def write_release(output_directory):
    """Write two runs, their bundles, a state and `expected.json` into the new, absolute `output_directory`."""
    output_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as working_directory, patch("platform.node", return_value="device"):
        os.chdir(working_directory)
        os.environ["CIL_CACHE"] = working_directory
        write_encoder()
        _write_runs()
        _write_state()
        (output_directory / "expected.json").write_text(json.dumps(_collect_expected_results()) + "\n")
        for name in ("run", "bundle", "naive-run", "naive-bundle"):
            shutil.copytree(name, output_directory / name, ignore=shutil.ignore_patterns("*.lock", "*.snapshot-*"))
        shutil.copy("state.db", output_directory)


if __name__ == "__main__":
    write_release(Path(sys.argv[1]).absolute())
