"""The behavior of a classifier in a forked child process."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys
from cil.runtime import BackendError, Classifier

bundle_path, image_path, backend = sys.argv[1:]
inherited = Classifier.load(bundle_path, backend=backend, threads=2)
if not os.fork():
    signal.alarm(60)  # A child that hangs must not outlive the test.
    for call in (
        lambda: inherited.classify(image_path),
        lambda: inherited.classify_many([image_path]),
        lambda: inherited.classify_boxes(image_path, [(0, 0, 9, 9)]),
        lambda: inherited.add("new", image_path),
        lambda: inherited.remove("fig"),
        lambda: inherited.labels,
    ):
        try:
            call()
        except BackendError as error:
            print("forked" in str(error))
    inherited.close()
    with Classifier.load(bundle_path, backend=backend, threads=2) as classifier:
        print(classifier.classify(image_path).label, flush=True)
    sys.exit()
print(os.wait()[1], inherited.classify(image_path).label)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
@pytest.mark.parametrize("backend", ["auto", "cpu", "openvino"])
def test_inherited_classifier_raises_and_the_child_exits(bundle_directory, dataset_directory, backend):
    command = [sys.executable, "-c", SCRIPT, bundle_directory, dataset_directory / "fig/0.png", backend]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.stdout.split() == ["True"] * 6 + ["fig", "0", "fig"], process.stderr
