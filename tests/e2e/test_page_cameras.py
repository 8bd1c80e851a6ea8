"""The web page through a camera's drop-outs, moves and bursts, in Chromium."""

import time
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest

from cil.runtime import Classifier
from cil.runtime.camera import Camera
from support.browser import expect, launch_chromium, open_page
from support.servers import run_server, run_snapshot_camera, wait_until
from support.videos import GROUNDS, make_crossing_object, make_sprite, render_frames, write_video

pytestmark = pytest.mark.slow

# Records each text of the live label and of the boxes.
RECORD_LABELS_SCRIPT = """() => {
    window.labelLog = [];
    const elements = ["prediction-label", "objects"].map((id) => document.getElementById(id));
    const observer = new MutationObserver(() => labelLog.push(...elements.map((element) => element.textContent)));
    for (const element of elements) observer.observe(element, {childList: true, subtree: true});
}"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def render_scene(label=None, ground="dark", x=96):
    """Return an RGB frame with the object `label` at the column `x`, or with no object."""
    frame = GROUNDS[ground]().clip(0, 255).astype(np.uint8)
    if label:
        frame[44:92, x : x + 48] = make_sprite(label, 48)
    return frame[..., ::-1]


def add_crop_classes(bundle, *labels):
    with Classifier.load(bundle, backend="cpu") as classifier:
        for label in labels:
            frame = render_scene(label)
            boxes = [(96 - margin, 44 - margin, 144 + margin, 92 + margin) for margin in (2, 4, 5, 6, 8, 10)]
            classifier.add(label, frame, boxes)


@dataclass
class DropOut:
    seconds: int
    next_label: str
    source: object = None
    ui: object = None

    @property
    def name(self):
        return f"{self.next_label}-{self.seconds}"


def test_a_drop_out_never_shows_a_stale_label_and_counts_each_object_once(browser, empty_bundle_directory):
    add_crop_classes(empty_bundle_directory, "kiwi", "lime")
    cases = [DropOut(seconds, label) for seconds in (4, 12) for label in ("kiwi", "lime")]
    with ExitStack() as stack:
        for case in cases:
            case.source = stack.enter_context(run_snapshot_camera(render_scene()))
        cameras = [Camera(case.source.url, name=case.name, find=True) for case in cases]
        server = stack.enter_context(run_server(empty_bundle_directory, *cameras))
        for case in cases:
            case.ui = stack.enter_context(open_page(browser, server, frame_interval_ms=2000))
            case.ui.click_button(case.name)
            case.ui.expect_text("#prediction-label", "Nothing in view")
        for case in cases:
            case.source.pixels = render_scene("kiwi")
        for case in cases:
            case.ui.expect_text("#prediction-label", "kiwi")
            case.ui.page.evaluate(RECORD_LABELS_SCRIPT)

        start_time = time.monotonic()
        for case in cases:
            case.source.pixels = None
        for case in cases:
            expect(case.ui["#prediction-label"]).to_be_empty()
        for case in cases:
            time.sleep(max(start_time + case.seconds - time.monotonic(), 0))
            case.source.pixels = render_scene(case.next_label)

        for case in cases:
            case.ui.expect_text("#prediction-label", case.next_label)
            texts = case.ui.page.evaluate("labelLog")
            assert set(texts) <= {"", "Looking…", case.next_label}, case.name
            case.source.pixels = render_scene()
        for case in cases:
            case.ui.expect_text("#prediction-label", "Nothing in view")
            expected_badges = ["1 kiwi"] if case.next_label == "kiwi" else ["1 kiwi", "1 lime"]
            expect(case.ui["#counts .badge"]).to_have_text(expected_badges)
        wait_until(lambda: not any(monitor.tracks.active_tracks for monitor in server.application.cameras.values()))
        statuses = server.get_json("/v1/cameras")["cameras"]
        assert [status["regions"][0]["counts"]["total"] for status in statuses] == [1, 2, 1, 2]


def test_a_moved_camera_is_reported_until_the_warning_is_dismissed(browser, empty_bundle_directory):
    scene = render_scene(ground="cluttered")
    with (
        run_snapshot_camera(scene) as source,
        run_server(empty_bundle_directory, Camera(source.url, name="gate", find=True)) as server,
        open_page(browser, server, frame_interval_ms=2000) as ui,
    ):
        ui.expect_text("#prediction-label", "Nothing in view")
        events = server.stream_events()
        source.pixels = np.roll(scene, 24, axis=1)
        assert next(data for kind, data in events if kind == "camera_moved")["camera"] == "gate"
        ui.expect_text("#move-warnings", "Camera gate moved")
        health = server.get_json("/healthz")
        assert (health["status"], health["warnings"][0]["code"]) == ("degraded", "camera_moved")

        ui.click_button("Dismiss", "#move-warnings")
        ui.expect_text("#status", "Running")
        assert server.get_json("/healthz")["status"] == "ok"
        assert 'cil_camera_moves_total{camera="gate"} 1.0' in server.send_request("GET", "/metrics").text


def test_a_burst_shows_its_frames_and_leaves_out_the_empty_scene_and_another_object(
    browser, empty_bundle_directory, monkeypatch
):
    monkeypatch.setattr("cil.runtime.server.routes.cameras.BURST_INTERVAL_SECONDS", 0)
    burst = [("kiwi", 40), ("kiwi", 90), ("kiwi", 140), (None, 0), (None, 0), (None, 0), ("lime", 20), ("lime", 70)]
    frames = (render_scene(label, x=x)[..., ::-1] for label, x in burst)
    with run_snapshot_camera(render_scene()) as source:
        camera = Camera(source.url)
        camera.next_frame = lambda: next(frames)
        with run_server(empty_bundle_directory, camera) as server, open_page(browser, server) as ui:
            ui.expect_text("#prediction-label", "Unknown")
            ui.select_class("kiwi")
            ui.click_button("Teach from camera")
            ui.expect_notification("Learned 3 images")
            expect(ui[".burst figure"]).to_have_text([""] * 3 + ["empty"] * 3 + ["other object"] * 2)
            expect(ui[".burst img"].last).to_have_js_property("naturalWidth", 160)

            empty_frame = server.send_request("GET", "/v1/cameras/camera/frame").content
            is_labeled = server.post_json("/v1/classify", empty_frame)["label"] is not None
            assert ("empty frames are classified as “kiwi”" in ui["#notification"].inner_text()) == is_labeled


def test_object_cards_go_on_after_a_typed_name_and_offer_no_former_name(browser, bundle_directory, tmp_path):
    frames = render_frames(GROUNDS["dark"](), [make_crossing_object("fig", 0.6, 0.9, size=48)], 1.6)
    camera = Camera(write_video(tmp_path / "belt.avi", frames), find=True, repeat=True)
    with run_server(bundle_directory, camera) as server, open_page(browser, server, frame_interval_ms=2000) as ui:
        ui.click_button("Other…", "#recent-objects .card:has-text('left at')")
        ui["#picker-input"].fill("kiwi")
        ui.page.keyboard.press("Enter")
        ui.expect_notification("as “kiwi”")
        first_key = ui["#recent-objects .card"].first.get_attribute("data-key")
        expect(ui["#recent-objects .card"].first).not_to_have_attribute("data-key", first_key)

        camera.close()
        button = ui["#recent-objects .card:not(.resolved) .candidate"].first
        label = button.inner_text()
        server.send_request("PATCH", "/v1/classes", label=label, to="renamed")
        ui.expect_text("#class-list", "renamed")
        expect(ui["#recent-objects .card:not(.resolved)"].get_by_role("button", name=label)).to_have_count(0)
        with ui.page.expect_download() as download:
            ui.click_element(ui["#download-counts"])
        assert download.value.suggested_filename.startswith("counts-camera-")
