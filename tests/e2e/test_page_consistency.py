"""The web page stays true to the server through concurrent edits, history operations and navigation, in Chromium."""

import json
from contextlib import contextmanager

import pytest

from cil.runtime import Prediction
from cil.runtime.camera import Camera
from support.browser import PHONE, expect, launch_chromium, make_png_files, open_page
from support.images import LABELS, make_image
from support.servers import make_image_parts, make_png, run_server, run_snapshot_camera, wait_until, write_video

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@contextmanager
def run_still_server(bundle, tmp_path, **options):
    """Run a server whose camera `door` shows a fig at a low frame rate."""
    video = write_video(tmp_path / "still.avi", [make_image("fig", 0)] * 4, rate=4)
    with run_server(bundle, Camera(video, name="door", repeat=True, **options)) as server:
        yield server


def get_region_names(server):
    return [region["name"] for region in server.get_json("/v1/cameras")["cameras"][0]["regions"]]


def test_the_header_undoes_the_last_redo_and_a_purged_row_has_no_button(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server, path="/#tab=more") as ui:
        for label in ("kiwi", "lime"):
            server.post_json("/v1/examples", make_png(label), label=label)
        kiwi_row = "#history-list .entry:has-text('kiwi')"
        ui.click_button("Undo", kiwi_row)
        ui.click_button("Redo", kiwi_row)
        ui.expect_text("#last-change", "kiwi")
        ui.click_button("Undo", "header")
        ui.expect_notification("Undone: teach 1 image as “kiwi”")
        assert server.get_labels() == [*LABELS, "lime"]

        server.send_request("DELETE", "/v1/classes", label="lime")
        expect(ui["#history-list .entry:has-text('Remove') button"]).to_have_count(1)
        server.post_json("/v1/purge")
        expect(ui["#history-list .entry:has-text('Remove an erased class')"]).to_have_count(1)
        expect(ui["#history-list button"]).to_have_count(0)


def test_the_target_and_the_open_class_follow_renames_joins_and_their_undos(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server, path="/#tab=classes&class=fig") as ui:
        ui.select_class("fig")
        ui.select_domain("default")

        def expect_name(name):
            expect(ui["#target-class"]).to_have_text(name)
            expect(ui["#detail-title"]).to_have_text(name)

        server.send_request("PATCH", "/v1/classes", label="fig", to="plum")
        expect_name("plum")
        server.post_json("/v1/classes/join", label="plum", into="egg")
        expect_name("egg")
        server.post_json("/v1/undo")
        expect_name("plum")
        server.post_json("/v1/undo")
        expect_name("fig")
        server.send_request("PATCH", "/v1/domains", name="default", to="day")
        expect(ui["#target-domain"]).to_have_text("day")

        ui.choose_files("Choose images", make_png_files("fig", [20]))
        ui.expect_notification("Learned 1 image as “fig” in the domain “day”")
        assert server.get_labels() == list(LABELS)


def test_a_correction_in_an_inactive_domain_says_that_it_has_no_effect(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server) as ui:
        ui.select_domain("night")
        ui.choose_files("Try an image", make_png_files("fig", [20]))
        ui.click_element(ui["#corrections .candidate"].first)
        ui.expect_notification("in the domain “night”, with no effect on answers yet")
        ui.expect_notification("is not used until it has images of 4 more classes")


def test_a_second_upload_keeps_the_first_report(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server) as ui:
        ui.select_class("kiwi")
        ui.choose_files("Choose images", make_png_files("kiwi", [0]) | {"notes.txt": b"text"})
        ui.expect_notification("notes.txt")
        ui.choose_files("Choose images", make_png_files("kiwi", [1, 2]))
        ui.expect_notification("Learned 2 images")
        ui.expect_text("#kept-reports", "notes.txt")
        ui.click_button("Close the report")
        expect(ui["#kept-reports"]).to_be_empty()


def test_no_class_is_named_like_the_negative_examples(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server, path="/#tab=classes&class=fig") as ui:
        ui.click_element(ui["#target-class"])
        ui["#picker-input"].fill("none of These")
        expect(ui["#picker-options b"]).to_have_text(["None of these"])
        ui.click_button("Cancel", "#picker")
        ui.click_button("Rename")
        ui["#prompt-input"].fill("None of these")
        ui.click_button("Rename", "#prompt")
        ui.expect_notification("stands for images of no class")

        server.send_request("PATCH", "/v1/classes", label="fig", to="None of these")
        expect(ui["#detail-title"]).to_have_text("None of these (class)")


def test_joining_a_confused_pair_asks_which_name_stays(browser, empty_bundle_directory):
    with run_server(empty_bundle_directory) as server:
        for label in LABELS[:3]:
            server.post_json("/v1/examples", files=make_image_parts(label, range(8)), label=label)
        server.post_json("/v1/examples", files=make_image_parts("apple", (8, 9)), label="bean")
        with open_page(browser, server, path="/#tab=quality") as ui:
            ui.click_button("Join…")
            expect(ui["#picker-options b"]).to_have_text(["apple", "bean"])
            assert len(server.get_labels()) == 3
            ui.click_element(ui["#picker-options button"].first)
            ui.expect_text("#last-change", "join the class “bean” into the class “apple”")


def test_regions_are_never_overwritten_or_discarded_unasked(browser, bundle_directory, tmp_path):
    with run_still_server(bundle_directory, tmp_path) as server, open_page(browser, server) as ui:
        ui.expect_text("#prediction-label", "fig")
        ui.click_button("Edit regions")
        ui.click_button("Add region")
        ui["#draft-regions input"].fill("entrée")
        for button_name in ("Cancel", "Webcam"):
            ui.click_button(button_name, "#live")
            ui.expect_text("#prompt-title", "Discard the changes")
            ui.click_button("Cancel", "#prompt")

        body = json.dumps({"regions": {"theirs": [0, 0, 20, 20]}})
        server.send_request("PUT", "/v1/cameras/door/layout", body, headers={"Content-Type": "application/json"})
        ui.expect_text("#region-conflict", "Someone else")
        ui.click_button("Save regions")
        ui.expect_text("#prompt-title", "Someone else has changed these regions")
        assert get_region_names(server) == ["theirs"]
        ui.click_button("Replace theirs")
        ui.expect_text("#regions", "entrée: ")
        assert get_region_names(server) == ["entrée"]


def test_on_a_phone_teach_is_in_view_and_back_restores_the_scroll_position(browser, bundle_directory, tmp_path):
    regions = {"left": (0, 0, 32, 64), "right": (32, 0, 64, 64)}
    with run_still_server(bundle_directory, tmp_path, regions=regions) as server:
        parts = [part for index in range(30) for part in make_image_parts(f"class {index}", [0])]
        labels = [("label", f"class {index}") for index in range(30)]
        server.post_json("/v1/examples/labelled", labels, files=parts)
        with open_page(browser, server, PHONE) as ui:
            expect(ui["#corrections"]).to_be_visible()
            for selector in ("#viewport", "#prediction-label", "#target-class", "#capture"):
                expect(ui[selector]).to_be_in_viewport(ratio=1)
            capture_box = ui["#capture"].bounding_box()
            assert capture_box["y"] + capture_box["height"] <= ui["#tabs"].bounding_box()["y"]

            ui.open_tab("classes")
            link = ui["#class-list a:has-text('class 25')"]
            for go_back in (ui["#back"].tap, ui.page.go_back):
                link.evaluate("link => link.scrollIntoView({block: 'center'})")
                position = ui.page.evaluate("scrollY")
                assert position > 500
                link.tap()
                ui.expect_text("#detail-title", "class 25")
                go_back()
                expect(link).to_be_visible()
                assert ui.page.evaluate("scrollY") == position


def test_the_inbox_shows_loading_a_reason_and_groups_that_are_labeled_as_one_change(browser, empty_bundle_directory):
    with run_snapshot_camera(None) as door, run_server(empty_bundle_directory, Camera(door.url)) as server:
        unknown = Prediction(None, 0, "default", (), 0, "no_classes")
        for time, label in enumerate(["kiwi", "lime", "kiwi", "plum", "kiwi", "lime"]):
            pixels = make_image(label, time)[..., ::-1]
            server.application.review_queue.offer_frame("camera", "frame", time, unknown, pixels, "crop")
        with open_page(browser, server) as ui:
            pending_routes = []
            ui.page.route("**/v1/inbox?*", lambda route: pending_routes.append(route), times=1)
            ui.open_tab("inbox")
            expect(ui["#inbox-frames"]).to_have_attribute("data-empty", "Loading…")
            wait_until(lambda: ui.page.wait_for_timeout(1) or pending_routes)[0].continue_()
            expect(ui["#inbox-frames .card-header b"]).to_have_text(["3 similar images", "2 similar images", "Unknown"])
            ui.expect_text("#inbox-frames .card:last-child", "No class has been taught yet")

            ui.click_element(ui[".frame-toggle"].first)
            ui.expect_text("#inbox-frames .card", "2 selected")
            ui.click_button("Other…", "#inbox-frames")
            ui.pick_option("kiwi")
            ui.expect_notification("Learned 2 images from camera camera as “kiwi”")
            ui.expect_text("#inbox-frames .card", "1 selected")
            assert [example["framing"] for example in server.get_json("/v1/examples")["examples"]] == ["crop"] * 2

            ui.click_button("Label all…")
            ui.pick_option("rest")
            ui.expect_notification("Learned 4 images")
            expect(ui["#inbox-frames .resolved"]).to_have_count(3)
            ui.click_button("Undo", "#inbox-frames")
            expect(ui["#inbox-frames .resolved"]).to_have_count(0)
            assert server.get_labels() == ["kiwi"]
