"""Each way to add examples on the web page, in Chromium."""

import io
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

from cil.runtime.camera import Camera
from support.browser import DESKTOP, PHONE, expect, launch_chromium, make_png_files, open_page
from support.images import LABELS, make_image
from support.servers import make_image_parts, make_png, run_server, run_snapshot_camera, wait_until
from support.videos import GROUNDS, make_crossing_object, render_frames, write_video

pytestmark = pytest.mark.slow

HTML_LABEL = '<img src=x onerror="document.title=1">'
NEGATIVE_TEXT = "None of these"
SHELF_REGIONS = {"left": (0, 0, 64, 64), "right": (64, 0, 128, 64)}


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def add_from_chooser(ui, button_name, target_text):
    ui.expect_text("#target-summary", target_text)
    ui.choose_files("Choose images", make_png_files("kiwi"))


def add_from_drop(ui, button_name, target_text):
    ui.drop_files("#target-summary", make_png_files("kiwi"), f"Drop to teach {target_text}")


def add_from_webcam(ui, button_name, target_text):
    ui.click_button("Webcam")
    ui.expect_text("#target-summary", f"8 images from the webcam {target_text}")
    ui.click_button("Teach from camera")
    expect(ui[".burst figure"]).to_have_count(8)


def add_from_camera(ui, button_name, target_text):
    ui.click_element(ui[".region"].last)
    ui.expect_text("#target-summary", f"8 images from region right of camera shelf {target_text}")
    ui.click_button("Teach from camera")


def add_from_object_card(ui, button_name, target_text):
    card = "#recent-objects .card:not(.resolved):has-text('left at')"
    ui.expect_text("#object-total", "object")
    ui.expect_text(card, "night" if "night" in target_text else "left at")
    ui.click_button(button_name, card)


def add_from_inbox(ui, button_name, target_text):
    ui.open_tab("inbox")
    ui.expect_text("#inbox .domain-button", "night" if "night" in target_text else "")
    ui.click_button(button_name, "#inbox-frames")


def create_cameras(add_examples, stack, directory):
    """Return the cameras that the input method `add_examples` needs. `stack` owns their snapshot servers."""
    if add_examples is add_from_object_card:
        frames = render_frames(GROUNDS["dark"](), [make_crossing_object("kiwi", 0.5, 0.6, size=48)], 1.3)
        return [Camera(write_video(directory / "belt.avi", frames), name="belt", find=True, repeat=True)]
    if add_examples in (add_from_camera, add_from_inbox):
        shelf = stack.enter_context(run_snapshot_camera(np.hstack([make_image("fig", 0), make_image("kiwi", 0)])))
        return [Camera(shelf.url, name="shelf", regions=SHELF_REGIONS if add_examples is add_from_camera else None)]
    return []


def check_add_and_undo(ui, server, add_examples, label, domain):
    """Add examples to `label` (None for negatives) with `domain` selected, check where they went, and undo it."""
    ui.open_tab("live")
    if domain:
        ui.select_domain(domain)
    ui.select_class(label or NEGATIVE_TEXT)

    label_text = f"as “{label or 'none of these'}”"
    uses_domain = label and domain  # Negative examples ignore the selected domain.
    target_text = f"{label_text} in the new domain “{domain}”" if uses_domain else label_text
    add_examples(ui, label or NEGATIVE_TEXT, target_text)
    ui.expect_notification(f"{label_text} in the domain “{domain}”" if uses_domain else label_text)

    examples = server.get_json("/v1/examples")["examples"]
    groups = {(example["label"], example["domain"]) for example in examples if example["name"] != "empty scene"}
    assert groups == {(label, domain if uses_domain else "default")}
    ui.expect_text("#last-change", label_text)
    assert ui["img[src=x]"].count() == 0

    ui.click_button("Undo", "header")
    ui.expect_notification("Undone: teach")
    assert server.get_json("/v1/examples")["examples"] == []
    ui.close_notification()


@pytest.mark.parametrize(
    "add_examples",
    [add_from_chooser, add_from_drop, add_from_webcam, add_from_camera, add_from_object_card, add_from_inbox],
)
def test_examples_go_to_the_displayed_target_as_one_change(
    browser, empty_bundle_directory, tmp_path, monkeypatch, add_examples
):
    monkeypatch.setattr("cil.runtime.server.tracks.BURST_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("cil.runtime.server.routes.cameras.BURST_INTERVAL_SECONDS", 0)
    with ExitStack() as stack:
        cameras = create_cameras(add_examples, stack, tmp_path)
        server = stack.enter_context(run_server(empty_bundle_directory, *cameras))
        if add_examples is add_from_inbox:
            wait_until(lambda: server.get_json("/v1/inbox")["frames"])
        with open_page(browser, server, DESKTOP) as ui:
            check_add_and_undo(ui, server, add_examples, HTML_LABEL, None)
            check_add_and_undo(ui, server, add_examples, None, "night")
        with open_page(browser, server, PHONE) as ui:
            check_add_and_undo(ui, server, add_examples, None, None)
            ui.open_tab("live")
            ui.select_class(HTML_LABEL)  # The domain button is disabled while "None of these" is selected.
            check_add_and_undo(ui, server, add_examples, HTML_LABEL, "night")


def test_an_upload_over_the_body_limit_is_one_change_and_lists_skipped_files(browser, empty_bundle_directory):
    photos = {name: content.ljust(400_000, b"\0") for name, content in make_png_files("kiwi", range(8)).items()}
    with run_server(empty_bundle_directory, max_body=1) as server, open_page(browser, server) as ui:
        ui.choose_files("Choose images", photos | {"notes.txt": b"text", "huge.png": bytes(2**20)})
        ui.pick_option("__proto__")
        ui.expect_notification("Learned 8 images as “__proto__”")
        ui.expect_notification("Skipped 2 files:huge.png is over this server's limit of 1 MB.notes.txt is ")

        ui.select_class("kiwi")
        ui.choose_files("Choose images", photos)
        ui.expect_notification("Moved 8 images from “__proto__”, which had no others and was removed.")
        ui.find_button("Undo").dblclick()
        ui.expect_text("#class-list", "__proto__8 images")
        ui.click_button("Undo")
        ui.expect_text("#notification", "Undone: teach 8 images as “__proto__”")
        assert server.get_labels() == []

        ui.find_button("Redo").dblclick()
        ui.expect_notification("Redone")
        assert server.get_labels() == ["__proto__"]


def test_the_drop_target_selects_the_action_and_one_click_corrects_a_test_image(browser, bundle_directory):
    tiff = io.BytesIO()
    Image.fromarray(make_image("fig", 20)).save(tiff, "TIFF")
    with run_server(bundle_directory) as server, open_page(browser, server) as ui:
        ui.select_class("an unrelated class")
        ui.drop_files("#viewport", {"fig.tif": tiff.getvalue()}, "Drop to classify it")
        ui.expect_text("#prediction-label", "fig")
        ui.expect_text("#prediction-details", "% sure")
        expect(ui["#frame"]).to_have_js_property("naturalWidth", 480)

        other_label = ui["#corrections .candidate"].first.inner_text()
        ui.click_button(other_label, "#corrections")
        ui.expect_notification(f"Learned 1 image as “{other_label}”")
        ui.expect_text("#prediction-label", other_label)

        ui.click_element(ui["#class-list a:has-text('egg')"])
        ui.drop_files("#detail-title", make_png_files("egg", [30]), "Drop to teach as “egg”")
        ui.expect_notification("Learned 1 image as “egg”")
        assert server.get_labels() == list(LABELS)
        assert [example["label"] for example in server.get_json("/v1/examples")["examples"]] == [other_label, "egg"]


def test_correcting_a_stored_example_is_reported_as_a_correction(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server) as ui:
        parts = [*make_image_parts("kiwi", range(8)), *make_image_parts("fig", [20])]
        server.post_json("/v1/examples", files=parts, label="kiwi")
        ui.choose_files("Try an image", make_png_files("fig", [20]))
        ui.expect_text("#prediction-label", "fig")
        ui.click_button("Other…", "#corrections")
        ui.pick_option("kiwi")
        ui.expect_notification("Corrected: it now knows 1 misclassified image as “kiwi”")
        ui.expect_text("#prediction-label", "kiwi")


def test_a_live_correction_adds_the_frame_at_the_time_of_the_click(browser, bundle_directory):
    with (
        run_snapshot_camera(make_image("fig", 20)) as door,
        run_server(bundle_directory, Camera(door.url, name="door")) as server,
    ):
        with open_page(browser, server, PHONE) as ui:
            ui.expect_text("#prediction-label", "fig")
            ui.click_button("Other…", "#corrections")
            expect(ui["#picker img"].first).to_be_visible()
            door.pixels = make_image("egg", 20)
            ui.expect_text("#prediction-label", "egg")
            ui.pick_option("date")
            ui.expect_notification("Learned 1 image from camera door as “date”")
        assert server.post_json("/v1/classify", make_png("fig", 20))["label"] == "date"
        assert server.post_json("/v1/classify", make_png("egg", 20))["label"] == "egg"


def test_inbox_cards_do_not_move_and_a_frame_is_dismissed_once_and_restored(
    browser, empty_bundle_directory, monkeypatch
):
    monkeypatch.setattr("cil.runtime.server.review_queue.MIN_FRAME_INTERVAL_SECONDS", 0)
    with (
        run_snapshot_camera(make_image("kiwi", 0)) as door,
        run_server(empty_bundle_directory, Camera(door.url)) as server,
    ):

        def get_frame_ids():
            return [frame["id"] for frame in server.get_json("/v1/inbox")["frames"]]

        (kiwi_id,) = wait_until(get_frame_ids)
        with open_page(browser, server, PHONE, "/#tab=inbox", shorten_delays=False) as ui:
            cards = ui["#inbox-frames .card"]
            button_box = ui.find_button(NEGATIVE_TEXT, "#inbox-frames").bounding_box()
            door.pixels = make_image("lime", 0)
            ui.expect_text("#refresh-inbox", "Show 1 new")
            assert cards.count() == 1
            assert ui.find_button(NEGATIVE_TEXT).bounding_box() == button_box

            ui.click_button("Show 1 new")
            lime_id = get_frame_ids()[0]
            card_offset = cards.last.evaluate("card => card.offsetTop")
            ui.find_button("Dismiss").dblclick()
            ui.expect_text("#inbox-frames", "Dismissed.")
            assert get_frame_ids() == [kiwi_id]
            assert cards.last.evaluate("card => card.offsetTop") == card_offset
            ui.click_button("Bring back")
            wait_until(lambda: get_frame_ids() == [lime_id, kiwi_id])

            ui.click_button("Other…", "#inbox-frames .card:last-child")
            server.post_json(f"/v1/inbox/{kiwi_id}", label="first")
            ui.pick_option("second")
            ui.expect_notification("Nothing was learned. Someone has already labeled this frame.")
        assert server.get_labels() == ["first"]


def drop_response(route):
    route.fetch()
    route.abort()


def drop_request(route):
    route.abort()


def test_a_lost_response_is_recovered_and_a_lost_request_is_reported(browser, empty_bundle_directory):
    with run_server(empty_bundle_directory) as server, open_page(browser, server) as ui:
        ui.select_class("kiwi")
        ui.page.route("**/examples?*", drop_response, times=1)
        ui.choose_files("Choose images", make_png_files("kiwi"))
        ui.expect_notification("Learned 3 images as “kiwi”")

        ui.page.route("**/examples?*", drop_request, times=1)
        ui.choose_files("Choose images", make_png_files("kiwi", [7]))
        ui.expect_notification("it is not known whether the change was applied")
        assert len(server.get_json("/v1/history")["changes"]) == 1

        ui.page.route("**/undo?*", drop_response, times=1)
        ui.click_button("Undo")
        ui.expect_notification("Undone: teach 3 images as “kiwi”")


def test_a_committed_change_without_a_stored_response_is_reported_as_applied(browser, empty_bundle_directory):
    with run_server(empty_bundle_directory) as server, open_page(browser, server) as ui:
        ui.select_class("kiwi")
        ui.page.route("**/examples?*", drop_response, times=1)
        ui.page.route("**/v1/replies/*", lambda route: route.fulfill(json={"done": True, "reply": None}))
        ui.choose_files("Choose images", make_png_files("kiwi"))
        ui.expect_notification("The change was applied, but its result was lost.")
