"""Durability under SIGKILL, a full disk and concurrent writers.

Each part checks that no acknowledged add is lost, and that no purged data remains in any file.
"""

import importlib
import itertools
import multiprocessing
import os
import random
import subprocess
import tempfile
import time
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import create_parser, select_parts, suppress_new_state_warning

from cil.runtime import Classifier, StateError
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.state import State

IMAGES_PER_CLASS = 3


class Device:
    """A state in `directory/device` that worker processes share, and a journal of their acknowledged operations."""

    def __init__(self, bundles, directory):
        self.bundles = bundles
        self.state_directory = directory / "device"
        self.state_directory.mkdir()
        self.state_path = self.state_directory / "state.db"
        self.journal_path = directory / "journal"
        self.journal_path.touch()

    def load_classifier(self, bundle):
        """Return a classifier for `bundle` with the shared state."""
        return Classifier.load(bundle, self.state_path, backend="cpu", threads=1)

    def append_to_journal(self, event, *values):
        """Record `event` with `values`, which contain no white space."""
        with self.journal_path.open("a") as file:
            file.write(" ".join([event, *values]) + "\n")

    def add_class(self, classifier, label):
        """Add random images to `label`."""
        # The images are noise, because the JPEGs of flat images share byte sequences that would look like remnants.
        rng = np.random.default_rng(zlib.crc32(label.encode()))
        classifier.add(label, rng.integers(0, 256, (IMAGES_PER_CLASS, 32, 32, 3), np.uint8))
        self.append_to_journal("added", label)

    def purge_class(self, classifier, label):
        """Remove and purge `label`, and record byte sequences of its data that must no longer be on the disk."""
        example_hash = classifier.examples(label)[0].hash
        (vector,) = classifier.store.database.read_vectors([(example_hash, classifier.bundle.spec.digest)]).values()
        crop = classifier.picture(example_hash)
        markers = label.encode(), example_hash.encode(), crop[-900:-868], vector.tobytes()[:32]
        self.append_to_journal("removing", label)
        classifier.remove(label)
        classifier.purge()
        self.append_to_journal("purged", *(marker.hex() for marker in markers))

    def run_job(self, job, worker_id, seconds, swap_bundles=False):
        """Repeat `job` for `seconds`.

        "add" adds classes, "purge" also purges each of them, and "swap" loads the two bundles alternately, which
        embeds the stored crops again. With `swap_bundles`, the job starts with the second bundle.
        """
        deadline = time.monotonic() + seconds
        labels = (f"{job}-{worker_id}-{index}." for index in itertools.count())
        for bundle in itertools.cycle(reversed(self.bundles) if swap_bundles else self.bundles):
            with self.load_classifier(bundle) as classifier:
                while job != "swap" and time.monotonic() < deadline:
                    label = next(labels)
                    self.add_class(classifier, label)
                    if job == "purge":
                        self.purge_class(classifier, label)
            if time.monotonic() > deadline:
                return

    def start_worker(self, *arguments):
        """Start and return a forked process that calls `run_job` with `arguments`."""
        process = multiprocessing.get_context("fork").Process(target=self.run_job, args=arguments)
        process.start()
        return process

    def verify_durability(self):
        """Check the state against the journal with both bundles, and print the number of operations."""
        records = [line.split() for line in self.journal_path.read_text().splitlines()]
        journal = defaultdict(set)
        for event, *values in records:
            journal[event].update(values)
        for bundle in self.bundles:
            with self.load_classifier(bundle) as classifier:
                classifier.store.database.verify()
                example_counts = {entry.label: entry.taught for entry in classifier.contents().classes if entry.taught}
                lost_labels = journal["added"] - journal["removing"] - (example_counts.keys() & set(classifier.labels))
            assert not lost_labels, f"Acknowledged classes are lost: {lost_labels}"
            assert set(example_counts.values()) <= {IMAGES_PER_CLASS}, f"An add is partial: {example_counts}"
        contents = [path.read_bytes() for path in self.state_directory.rglob("*") if path.is_file()]
        remnants = [
            marker for marker in map(bytes.fromhex, journal["purged"]) if any(marker in content for content in contents)
        ]
        assert not remnants, f"Purged data remains on the disk: {remnants}"
        purge_count = sum(event == "purged" for event, *_ in records)
        print(f"  verified {len(journal['added'])} adds and {purge_count} purges", flush=True)


def measure_kills(arguments, device):
    """Workers are killed at random times while they add or purge. Every tenth is killed during a bundle change."""
    rng = random.Random(0)
    for index in range(arguments.kills):
        job = rng.choice(["add", "purge", "purge"])
        swap_bundles = index % 10 == 9
        journal_size = device.journal_path.stat().st_size
        process = device.start_worker(job, index, 600, swap_bundles)
        while not swap_bundles and process.is_alive() and device.journal_path.stat().st_size == journal_size:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.5 if swap_bundles else 0.3))
        assert process.is_alive(), f"Worker {index} exited with code {process.exitcode} before it was killed."
        process.kill()
        process.join()
        State(Bundle(device.bundles[0]), device.state_path).database.verify()
    device.verify_durability()


def measure_full_disk(arguments, device):
    """Each job runs on a 2 MB tmpfs until it is full. Mounting that requires root."""
    directory = device.state_directory
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", directory], check=True)
    try:
        for job in ("add", "purge", "swap"):
            try:
                device.run_job(job, 0, min(20, arguments.seconds))
            except StateError as error:
                print(f"  {job}: {error}")
        subprocess.run(["mount", "-o", "remount,size=64m", directory], check=True)
        device.verify_durability()
    finally:
        subprocess.run(["umount", directory], check=True)


def measure_concurrency(arguments, device):
    """Seven processes add, purge and change bundles at the same time."""
    jobs = ["add", "add", "add", "purge", "purge", "swap", "swap"]
    processes = [device.start_worker(job, index, arguments.seconds, index % 2 == 1) for index, job in enumerate(jobs)]
    for process in processes:
        process.join()
    exit_codes = [process.exitcode for process in processes]
    assert not any(exit_codes), f"The workers' exit codes are {exit_codes}."
    device.verify_durability()


def main():
    """Run each selected part on a new state."""
    parts = [measure_kills, measure_full_disk, measure_concurrency]
    parser = create_parser(__doc__, parts)
    parser.add_argument("bundle", type=Path, help="a bundle; one with a tiny encoder is fastest")
    parser.add_argument("other_bundle", type=Path, help="a bundle with another encoder")
    parser.add_argument("--kills", type=int, default=200, help="the number of workers to kill")
    parser.add_argument("--seconds", type=float, default=45, help="the duration of the concurrent jobs")
    arguments = parser.parse_args()
    suppress_new_state_warning()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    importlib.import_module("onnxruntime")  # The forked workers then start without importing it.
    for name, measure_part in select_parts(parts, arguments.only).items():
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            measure_part(arguments, Device([arguments.bundle, arguments.other_bundle], Path(directory)))


if __name__ == "__main__":
    main()
