"""The graph of the lookup, the head and the rule against the runtime, on synthetic embeddings."""

from dataclasses import replace

import cv2
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cil.export.onnx_file.head_graph import HeadGraph, compute_class_maxima
from cil.export.onnx_file.tracing import GraphBuilder, Tensor
from cil.export.onnx_file.verification import generate_probes, list_class_indices
from cil.runtime.backends.engine_builder import build_plan
from cil.runtime.baselines.registry import DEFAULT_METHOD, METHODS
from cil.runtime.common.names import NEGATIVE_LABEL
from cil.runtime.learning.model import EmbeddedBatch, Model
from cil.runtime.results import CalibrationStatus
from cil.runtime.scoring.statistics import ExampleTable, compute_statistics
from cil.runtime.scoring.whitening import normalize_rows
from support.embeddings import AUGMENTED_SPEC, PLAIN_SPEC, WIDTH, make_examples, make_lit_examples


def make_unit_examples(*arguments, label=None, **options):
    examples = make_examples(*arguments, **options)
    labels = examples.labels if label is None else [label] * len(examples)
    embeddings = normalize_rows(examples.embeddings)
    return ExampleTable.from_embeddings(examples.hashes, labels, examples.domains, embeddings, examples.keys)


def build_model(tables, corrections=(), spec=AUGMENTED_SPEC, **options):
    examples = ExampleTable.concatenate(tables)
    statistics = compute_statistics(examples)
    if corrections:
        statistics = replace(statistics, corrections=ExampleTable.concatenate(corrections))
    return Model(spec, METHODS[DEFAULT_METHOD], statistics, list(dict.fromkeys(examples.domains)), {}, **options)


def build_full_model():
    """Three domains, an outlier class, corrections, and active and overruled negative examples."""
    tables = [
        make_unit_examples(1, [8] * 7),
        make_unit_examples(2, [8], first_class=7, offset=np.linspace(-0.6, 0.6, WIDTH)),
        make_unit_examples(3, [8] * 10, domain="night", offset=0.15),
        make_unit_examples(4, [6] * 3, domain="fog", offset=-0.2),
    ]
    corrections = [
        make_unit_examples(5, [3, 2], first_class=20, label="01"),
        make_unit_examples(6, [1], first_class=22, label="04"),
        make_unit_examples(7, [4], first_class=23, label=NEGATIVE_LABEL),
        make_unit_examples(8, [6], first_class=2, label=NEGATIVE_LABEL),
    ]
    return build_model(tables, corrections)


def build_model_with_min_confidence():
    model = build_full_model()
    rules = {domain: replace(rule, min_confidence=0.9) for domain, rule in model.scorer.rules.items()}
    model.scorer = model.scorer.replace_rules(rules)
    return model


def build_model_with_unusable_domain():
    model = build_full_model()
    model.calibration_status = CalibrationStatus("unusable", unusable_domains=("night",))
    return model


def build_model_with_conditions():
    """Two conditions in one of two domains, and corrections in the smaller condition."""
    tables = [make_lit_examples(1, range(8), 6), make_lit_examples(2, range(8, 14), 6, is_dusk=True)]
    corrections = make_lit_examples(3, [30], 3, is_dusk=True).assign_groups([("09", "default")] * 3)
    model = build_model([*tables, make_unit_examples(4, [6] * 3, domain="fog", offset=-0.2)], [corrections])
    assert list(model.scorer.aligners) == ["default"]
    return model


# Each model, and a reason that some probe must be rejected for.
MODELS = {
    "full": (build_full_model, "negative_example"),
    "minimum confidence": (build_model_with_min_confidence, "low_confidence"),
    "unusable domain": (build_model_with_unusable_domain, "calibration_unusable"),
    "conditions": (build_model_with_conditions, "low_margin"),
    "one class": (lambda: build_model([make_unit_examples(1, [30])]), "low_score"),
    "distance limits": (lambda: build_model([make_unit_examples(1, [40] * 4)]), "low_margin"),
    "calibrated": (lambda: build_model([make_unit_examples(1, [8] * 3)], calibration=(0.7, {"bias": 1})), "low_score"),
    "no distance limits": (lambda: build_model([make_unit_examples(1, [8] * 3)], spec=PLAIN_SPEC), "low_score"),
}


def serialize_head_graph(model):
    builder = GraphBuilder()
    keys = Tensor(builder, "keys", np.float32)
    embeddings = Tensor(builder, "embeddings", np.float32)
    outputs = HeadGraph(builder, model, keys).classify_embeddings(embeddings)
    inputs = [(tensor, ("batch", WIDTH)) for tensor in (keys, embeddings)]
    graph = builder.build_model(inputs, [(output, None) for output in outputs])
    return graph.SerializeToString(), [output.name for output in outputs]


def run_head_graph(model, probes):
    session = onnxruntime.InferenceSession(serialize_head_graph(model)[0], providers=["CPUExecutionProvider"])
    return session.run(None, {"keys": probes.keys, "embeddings": probes.embeddings})


@pytest.mark.parametrize("name", MODELS)
def test_graph_gives_the_runtime_predictions(name):
    build, expected_reason = MODELS[name]
    model = build()
    probes = generate_probes(model, np.random.default_rng(1))
    domains = model.scorer.router.find_domains(probes.keys)
    batch = EmbeddedBatch(probes.embeddings, domains, probes.embeddings, probes.keys)
    predictions = model.decide_labels(batch, model.score_embeddings(batch))

    scores, class_indices, confidences = run_head_graph(model, probes)

    assert {None, expected_reason} <= {prediction.reason for prediction in predictions}
    assert set(domains) == set(model.domains)
    assert class_indices.tolist() == list_class_indices(predictions, model)
    assert confidences == pytest.approx([prediction.confidence for prediction in predictions], abs=1e-3)
    expected_scores = [[candidate.score for candidate in prediction.candidates] for prediction in predictions]
    np.testing.assert_allclose(-np.sort(-scores)[:, :5], expected_scores, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_opencv_gives_the_outputs_of_onnx_runtime(name):
    model = MODELS[name][0]()
    probes = generate_probes(model, np.random.default_rng(1))[::8]
    content, output_names = serialize_head_graph(model)
    network = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))
    network.setInput(np.ascontiguousarray(probes.keys), "keys")
    network.setInput(np.ascontiguousarray(probes.embeddings), "embeddings")
    for actual, expected in zip(network.forward(output_names), run_head_graph(model, probes), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if name in ("unusable domain", "conditions")])
def test_tensorrt_builds_every_optional_part(name, tmp_path):
    path = tmp_path / "head.onnx"
    path.write_bytes(serialize_head_graph(MODELS[name][0]())[0])
    profile = {name: [(batch_size, WIDTH) for batch_size in (1, 1, 16)] for name in ("keys", "embeddings")}
    assert len(build_plan(pytest.importorskip("tensorrt_rtx"), path, profile))


def test_full_model_has_every_optional_part():
    scorer = build_full_model().scorer
    assert scorer.lighting_scores["default"]
    assert scorer.overruled_negatives
    assert {-1, 1, 4} <= set(scorer.extra_prototypes.classes)
    assert scorer.head.prototypes["default"] is not scorer.head.prototypes["night"]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_class_maxima_equal_the_maximum_of_each_class(column_counts):
    rng = np.random.default_rng(0)
    classes = rng.permutation(np.repeat(np.arange(len(column_counts)), column_counts))
    scores = rng.normal(size=(20, len(classes)))
    expected = np.stack([scores[:, classes == index].max(1) for index in range(len(column_counts))], axis=1)
    assert np.array_equal(compute_class_maxima(scores, classes), expected)


@pytest.mark.parametrize("operation", [bool, np.asarray, np.sin, np.median, lambda tensor: tensor[0]])
def test_untraceable_operation_raises(operation):
    with pytest.raises(TypeError):
        operation(Tensor(GraphBuilder(), "scores", np.float32))
