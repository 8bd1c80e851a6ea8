"""The hnswlib index of a classifier that has many classes."""

import pytest

from cil.runtime.scoring import search
from support.images import LABELS, make_image, make_images, write_dataset

pytestmark = pytest.mark.slow

QUERIES = [make_image(f"class {index}", 20) for index in range(0, 150, 5)]


@pytest.fixture(scope="module")
def large_state_path(artifacts_directory, tmp_path_factory):
    from cil.runtime import Classifier

    pytest.importorskip("hnswlib")
    directory = tmp_path_factory.mktemp("search")
    with Classifier.load(artifacts_directory / "bundle", directory / "state.db", "cpu") as classifier:
        classifier.add_folder(write_dataset(directory / "data", [f"class {index}" for index in range(150)], range(3)))
    return directory / "state.db"


@pytest.fixture
def large_classifier(classifier, large_state_path, monkeypatch):
    monkeypatch.setattr(search, "MIN_INDEXED_CLASSES", 100)
    classifier.merge(large_state_path)
    return classifier


@pytest.fixture
def index_queries(monkeypatch):
    """A list that gains an item for each query of an index."""
    queries = []
    find_neighbors = search.PrototypeIndex.find_neighbors

    def record_query(index, embedding):
        queries.append(embedding)
        return find_neighbors(index, embedding)

    monkeypatch.setattr(search.PrototypeIndex, "find_neighbors", record_query)
    return queries


def build_index(classifier, index_queries):
    """Classify enough images to start a build, wait for it, and return the index."""
    classifier.classify_many(QUERIES * 2)
    classifier.model_cache.index_builder.wait_until_idle()
    index_queries.clear()
    return classifier.model_cache.index_builder.index


def test_index_is_built_on_demand_and_gives_the_exact_predictions(large_classifier, index_queries):
    expected = large_classifier.classify_many(QUERIES)
    assert large_classifier.model_cache.index_builder.index is None
    build_index(large_classifier, index_queries)
    assert large_classifier.classify_many(QUERIES) == expected
    assert len(index_queries) == len(QUERIES)


def test_added_and_removed_classes_take_effect_with_the_existing_index(large_classifier, index_queries):
    build_index(large_classifier, index_queries)
    large_classifier.add("grape", make_images("grape"))
    large_classifier.remove(LABELS[0])
    added, removed = large_classifier.classify_many([make_image("grape", 20), make_image(LABELS[0], 20)])
    assert added.label == "grape"
    assert LABELS[0] not in [candidate.label for candidate in removed.candidates]
    assert len(index_queries) == 2


def test_obsolete_index_is_rebuilt(large_classifier, index_queries):
    first_index = build_index(large_classifier, index_queries)
    for index in range(5):
        large_classifier.rename(f"class {index}", f"renamed {index}")
    assert large_classifier.classify(make_image("class 0", 0)).label == "renamed 0"
    assert not index_queries

    assert build_index(large_classifier, index_queries) is not first_index
    predictions = large_classifier.classify_many(make_images("class 0", range(3)))
    assert [prediction.label for prediction in predictions] == ["renamed 0"] * 3
    assert index_queries
