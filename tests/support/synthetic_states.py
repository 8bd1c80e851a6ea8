"""States and examples for tests that need no encoder."""

import numpy as np

from cil.runtime.store.bundle import Bundle
from cil.runtime.store.state import State
from cil.runtime.store.transaction import NewExample
from support.released_formats import FORMATS_DIRECTORY


def open_state(path):
    """Return the state `path`, on a bundle with the classes äpfel, bean, corn, date and egg in the domain "day"."""
    return State(Bundle(FORMATS_DIRECTORY / "2/bundle"), path)


def add_example(store, index, label, domain="day"):
    """Add an example whose hash and random vector derive from `index`, and return the change's id or None."""
    spec = store.read_catalog().spec
    example_hash = f"{index:032x}"
    vector = np.random.default_rng(index).uniform(-0.1, 0.1, spec.vector_lengths[0])
    with store.open_writer() as writer:
        writer.stage_vector((example_hash, spec.digest), vector)
        with store.open_transaction(writer) as transaction:
            return transaction.add_examples([NewExample(example_hash, label, domain, "")]).change
