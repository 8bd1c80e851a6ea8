"""`Classifier.embed`."""

import numpy as np

from support.images import LABELS, make_image


def test_embeddings_are_unit_rows_in_input_order(classifier):
    images = [make_image(label, 30) for label in LABELS]
    embeddings = classifier.embed(images)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-3)
    np.testing.assert_allclose(classifier.embed(images[2])[0], embeddings[2], atol=1e-3)
    assert classifier.embed([]).shape == (0, embeddings.shape[1])
