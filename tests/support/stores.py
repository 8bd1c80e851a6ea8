"""Shortcuts for tests of states, runs and bundle updates. They use only the documented API."""

from pathlib import Path

from cil.runtime import Classifier


def count_examples(contents):
    """Return the number of examples of each class in `contents`."""
    return {row.label: row.examples for row in contents.classes}


def list_warning_codes(result):
    """Return the code of each warning in `result`."""
    return [warning.code for warning in result.warnings]


def get_state_path(classifier):
    """Return the path of the state of `classifier`."""
    return Path(classifier.contents().state)


def import_state(classifier, run_directory):
    """Import the state of `classifier` into the run, and return the `Lesson`."""
    from cil.trainer import train

    return train(get_state_path(classifier), run_directory).lesson


def update_bundle(run_directory, bundle_directory, **options):
    """Export the run over the bundle, and return a new classifier that is loaded with `options`."""
    from cil.export import export

    export(run_directory, bundle_directory, precisions=("int8",))
    return Classifier.load(bundle_directory, backend="cpu", **options)


def build_other_run(build_once, dataset_directory):
    """Return a read-only run of the classes of `dataset_directory` with another tiny encoder."""

    def build_run(directory):
        from cil.trainer import train
        from support.encoders import write_tiny_encoder

        (directory / "encoder").mkdir()
        write_tiny_encoder(directory / "encoder", seed=1, size=48)
        train(dataset_directory, directory / "run", encoder=f"local-dir:{directory / 'encoder'}")

    return build_once("other-encoder-run", build_run) / "run"
