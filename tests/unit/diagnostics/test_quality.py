"""The quality report. The server's tests cover its route."""

from cil.runtime.diagnostics.quality import build_quality_report


def test_examples_that_trained_an_adapter_are_not_counted(classifier):
    scorer = classifier.model.scorer
    scorer.unseen_sample = scorer.unseen_sample[:4]
    report = build_quality_report(classifier.model)
    assert report.judged == 4
    assert {point.answered for point in report.curve} <= {0, 0.25, 0.5, 0.75, 1}
    assert len(report.curve) == 100


def test_curve_is_empty_if_every_example_trained_the_adapter(classifier):
    scorer = classifier.model.scorer
    scorer.unseen_sample = scorer.unseen_sample[:0]
    assert build_quality_report(classifier.model).curve == []
