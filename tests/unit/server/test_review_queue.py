"""Admission to, and eviction from, the review queue."""

from contextlib import nullcontext
from types import SimpleNamespace

from cil.runtime import Prediction
from cil.runtime.camera import RegionPrediction
from cil.runtime.server.events import EventBus
from cil.runtime.server.review_queue import ReviewQueue
from support.images import make_image


def make_queue(classifier, capacity):
    return ReviewQueue(capacity, EventBus(), SimpleNamespace(lease_classifier=lambda: nullcontext(classifier)))


def test_each_uncertain_scene_is_queued_once(classifier):
    queue = make_queue(classifier, 9)
    unknown = Prediction(None, 0, "default", (), 0.9)
    uncertain = Prediction("a", 0, "default", (), 0.6)
    confident = Prediction("a", 0, "default", (), 0.9)
    frames = [(0, "a", unknown), (1, "soon", unknown), (10, "b", confident), (20, "c", uncertain), (30, "a", uncertain)]
    for time, scene, prediction in frames:
        pixels = make_image(scene, 0)
        queue.offer_region_frame(RegionPrediction("door", "frame", time, prediction, False, prediction, pixels))
    assert [item.time for item in queue.list_items()] == [20, 0]


def test_full_queue_evicts_a_near_duplicate_before_an_old_frame(classifier):
    queue = make_queue(classifier, 3)
    unknown = Prediction(None, 0, "default", (), 0.1)
    for time, (scene, brightness) in enumerate([("a", 1), ("b", 1), ("c", 1), ("c", 0.99), ("c", 0.98)]):
        queue.offer_frame("door", "frame", time, unknown, make_image(scene, 0, brightness), "frame")
    assert [item.time for item in queue.list_items()][1:] == [1, 0]
