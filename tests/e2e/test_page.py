"""The web page in Chromium: regions, class maintenance, connection loss, messages and sign-in."""

import threading
import time
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from cil.runtime import Classifier
from cil.runtime.camera import Camera
from support.browser import DESKTOP, PHONE, expect, launch_chromium, make_png_files, open_page
from support.images import LABELS, make_image, write_dataset
from support.servers import (
    TOKEN,
    find_free_port,
    make_image_parts,
    make_png,
    run_server,
    run_snapshot_camera,
    wait_until,
)
from support.videos import GROUNDS, make_crossing_object, render_frames, write_video

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def shelf_camera():
    """A snapshot camera of 128 x 64 pixels, with a fig on the left and corn on the right."""
    with run_snapshot_camera(np.hstack([make_image("fig", 0), make_image("corn", 0)])) as camera:
        yield camera


def get_region_boxes(server):
    (camera,) = server.get_json("/v1/cameras")["cameras"]
    return {region["name"]: region["box"] for region in camera["regions"]}


def drag_pointer(ui, start, end):
    """Drag from `start` to `end`, which are (x, y) fractions of the frame. A phone uses touch events."""
    ui["#viewport"].scroll_into_view_if_needed()
    area = ui["#image-area"].bounding_box()
    start_point, end_point = (
        {"x": area["x"] + x * area["width"], "y": area["y"] + y * area["height"]} for x, y in (start, end)
    )
    if ui.is_phone:
        session = ui.page.context.new_cdp_session(ui.page)
        for event_type, points in [("touchStart", [start_point]), ("touchMove", [end_point]), ("touchEnd", [])]:
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
            ui.page.wait_for_timeout(150)  # A faster gesture is a fling, and the next tap would only cancel it.
    else:
        ui.page.mouse.move(**start_point)
        ui.page.mouse.down()
        ui.page.mouse.move(**end_point)
        ui.page.mouse.up()


def activate_by_keyboard(ui, name):
    """Press Tab until the focused control's accessible text contains `name`, then press Enter."""
    script = "[...document.querySelectorAll(':focus')].map((item) => item.ariaLabel ?? item.textContent).join()"
    for _ in range(40):
        ui.page.keyboard.press("Tab")
        if name in ui.page.evaluate(script):
            ui.page.keyboard.press("Enter")
            return
    pytest.fail(f"The Tab key does not reach {name!r}.")


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_regions_are_drawn_named_moved_removed_and_restored(browser, bundle_directory, shelf_camera, device):
    with (
        run_server(bundle_directory, Camera(shelf_camera.url, name="shelf")) as server,
        open_page(browser, server, device) as ui,
    ):
        expect(ui["#frame"]).to_have_js_property("naturalWidth", 128)
        ui.click_button("Edit regions")
        drag_pointer(ui, (0.625, 0.25), (0.75, 0.5))
        drag_pointer(ui, (0.5, 0.001), (0.999, 0.999))
        ui["#draft-regions input"].first.fill("inner one")
        ui["#draft-regions input"].last.fill("a/b")
        drag_pointer(ui, (0.6875, 0.375), (0.6875, 0.625))
        ui.click_button("Save regions")
        ui.expect_notification("“a/b” is not a valid region name")
        ui.close_notification()

        ui["#draft-regions input"].last.fill("outer")
        ui.click_button("Save regions")
        ui.expect_text("#regions", "outer: corn")
        assert get_region_boxes(server) == {"inner-one": [80, 32, 96, 48], "outer": [64, 0, 128, 64]}
        ui.close_notification()
        for name in ("outer", "inner-one"):
            ui.click_element(ui[f".region:has-text('{name}') span"])
            expect(ui.find_button(name, "#region-selector")).to_have_attribute("aria-pressed", "true")

        ui.click_button("Edit regions")
        ui.click_button("Remove")
        ui[".region"].press("ArrowLeft")
        ui[".region"].press("Shift+ArrowUp")
        ui.click_button("Save regions")
        ui.expect_notification("now classifies 1 region")
        assert get_region_boxes(server) == {"outer": [61, 0, 125, 62]}

        ui.click_button("Undo")
        ui.expect_notification("Undone: change the regions or object finding of camera shelf.")
        expect(ui[".region"]).to_have_count(2)


def test_detection_boxes_counts_and_learns_an_object(browser, empty_bundle_directory, tmp_path):
    frames = render_frames(GROUNDS["dark"](), [make_crossing_object("fig", 0.6, 0.9, size=48)], 1.6)
    camera = Camera(write_video(tmp_path / "belt.avi", frames), repeat=True)
    with run_server(empty_bundle_directory, camera) as server, open_page(browser, server, PHONE) as ui:
        ui.click_element(ui.page.get_by_role("switch"))
        ui.expect_text("#counts", "unknown")
        ui.page.wait_for_selector(".object")
        ui.close_notification()

        ui.select_class("fig")
        ui.expect_text("#target-summary", "the object in view, or the next one")
        ui.click_button("Teach from camera")
        ui.expect_text("#counts", "fig")
        ui.expect_text("#recent-objects", "% sure")
        ui.close_notification()

        ui.click_button("This is empty")
        ui.expect_text("#last-change", "set the empty scene of camera camera")


def test_a_camera_failure_clears_its_prediction(browser, bundle_directory, shelf_camera):
    camera = Camera(shelf_camera.url, name="shelf", regions={"left": (0, 0, 64, 64)})
    with run_server(bundle_directory, camera) as server, open_page(browser, server) as ui:
        ui.expect_text("#prediction-label", "fig")
        pixels = shelf_camera.pixels
        shelf_camera.pixels = None
        ui.expect_text("#status", "Camera error: shelf")
        expect(ui["#prediction-label"]).to_be_empty()

        shelf_camera.pixels = pixels
        ui.expect_text("#prediction-label", "fig")
        expect(ui["#warnings"]).to_be_empty()


def test_an_unresponsive_server_clears_predictions_until_it_restarts(
    browser, bundle_directory, shelf_camera, monkeypatch
):
    port = find_free_port()
    resume_event = threading.Event()

    def get_time_after_resume():
        resume_event.wait()
        return time.time()

    with ExitStack() as page_stack, ExitStack() as server_stack:

        def start_server(**regions):
            camera = Camera(shelf_camera.url, name="shelf", regions=regions)
            return server_stack.enter_context(run_server(bundle_directory, camera, port=port))

        server = start_server(left=(0, 0, 64, 64))
        ui = page_stack.enter_context(open_page(browser, server))
        ui.expect_text("#prediction-label", "fig")

        # The next heartbeat blocks the event loop, so every connection stays open and nothing is sent.
        monkeypatch.setattr("cil.runtime.server.events.time", SimpleNamespace(time=get_time_after_resume))
        try:
            ui.expect_text("#status", "No connection")
            expect(ui["#prediction-label"]).to_be_empty()
            expect(ui[".region"]).to_have_text("left")
        finally:
            resume_event.set()

        server_stack.close()
        start_server(right=(64, 0, 128, 64))
        ui.expect_text("#prediction-label", "corn")
        expect(ui[".region"]).to_have_text("right: corn")
        ui.expect_text("#status", "Running")


def test_an_old_prediction_is_marked_as_not_live(browser, bundle_directory, shelf_camera, monkeypatch):
    camera = Camera(shelf_camera.url, regions={"left": (0, 0, 64, 64)})
    with run_server(bundle_directory, camera) as server, open_page(browser, server) as ui:
        ui.expect_text("#prediction-label", "fig")
        monkeypatch.setattr("cil.runtime.server.events.time", SimpleNamespace(time=lambda: time.time() + 60))
        ui.expect_text("#prediction-details", "Not live: as of")


def test_a_class_is_edited_by_keyboard_and_reflects_other_clients(browser, empty_bundle_directory):
    with run_server(empty_bundle_directory) as server, open_page(browser, server) as ui:
        for label in ("fig", "kiwi"):
            server.post_json("/v1/examples", files=make_image_parts(label), label=label)
        ui.expect_text("#class-list", "kiwi")
        activate_by_keyboard(ui, "kiwi")
        expect(ui[".example"]).to_have_count(4)
        activate_by_keyboard(ui, "Delete this image")
        expect(ui[".example"]).to_have_count(3)
        expect(ui.find_button("Delete this image")).to_be_focused()
        ui.find_button("Delete this image").dblclick()
        ui.expect_text("#detail-summary", "2 images")

        server.send_request("DELETE", "/v1/classes", label="kiwi")
        ui.expect_text("#detail-summary", "renamed or removed")
        expect(ui["#detail-actions button"]).to_have_count(0)
        server.post_json("/v1/undo")
        expect(ui[".example"]).to_have_count(2)

        activate_by_keyboard(ui, "Rename")
        ui.page.keyboard.type("fig\n")
        ui.expect_notification("The class “fig” already exists. Choose another name, or join the two classes.")
        activate_by_keyboard(ui, "Join into")
        ui.page.keyboard.press("ArrowDown")
        ui.page.keyboard.press("Enter")
        ui.expect_text("#detail", "fig 6 images")

        activate_by_keyboard(ui, "Remove class")
        ui.expect_notification("Removed the class “fig”, with 6 images")
        expect(ui["#tab-classes"]).to_be_focused()
        assert server.get_labels() == []


def test_negatives_and_domains_are_edited_and_a_backup_is_downloaded(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server, PHONE, "/#tab=classes") as ui:
        server.post_json("/v1/examples/none", files=make_image_parts("kiwi"))
        server.post_json("/v1/examples", files=make_image_parts("fig", (20, 21)), label="fig", domain="dusk")
        ui.click_element(ui["#class-list a:has-text('None of these')"])
        expect(ui[".example"]).to_have_count(4)
        ui.click_button("Give them a class…")
        ui.pick_option("kiwi")
        ui.expect_text("#detail", "kiwi 4 images")

        ui.open_tab("more")
        ui.close_notification()
        ui.click_element(ui["#domain-list a:has-text('Not in use until')"])
        expect(ui[".example"]).to_have_count(2)
        ui.click_button("Rename")
        ui["#prompt-input"].fill("night")
        ui.click_button("Rename", "#prompt")
        ui.expect_text("#detail-title", "night")
        ui.click_button("Remove domain")
        ui.expect_notification("Removed the domain “night”, with 2 images")
        ui.close_notification()

        ui.click_button("Undo", "#history-list .entry:has-text('as “kiwi”')")
        ui.expect_text("#history-list .undone", "Teach 4 images as “kiwi”")
        ui.close_notification()
        with ui.page.expect_download() as download:
            ui.click_element(ui["#backup"])
        with Classifier.load(bundle_directory, download.value.path(), backend="cpu", read_only=True) as restored:
            assert restored.labels == list(LABELS)
            assert restored.contents().none_examples == 4


def test_the_quality_tab_resolves_doubtful_labels_and_calibrates(browser, empty_bundle_directory, tmp_path):
    with run_server(empty_bundle_directory) as server, open_page(browser, server, path="/#tab=quality") as ui:
        for label in LABELS[:3]:
            server.post_json("/v1/examples", files=make_image_parts(label, range(8)), label=label)
        server.post_json("/v1/examples", make_png("kiwi"), label="kiwi")
        server.post_json("/v1/examples", files=make_image_parts("apple", (8, 9)), label="bean")
        ui.expect_text("#confused-pairs", "apple and bean")
        ui.expect_text("#weak-classes", "kiwi1 image, needs more")
        ui.click_button("Keep “bean”")
        expect(ui["#doubtful-labels .card"]).to_have_count(1)
        ui.expect_text("#last-change", "keep a doubtful label of “bean”")
        ui.click_button("Change to “apple”")
        expect(ui["#doubtful-labels .card"]).to_have_count(0)

        ui["#min-confidence"].fill("90")
        ui.expect_text("#trade-off", "Of the taught images, it answers")
        ui.click_button("Apply")
        ui.expect_text("#last-change", "answer only when 90% sure")
        assert server.get_json("/v1/quality")["min_confidence"] == 0.9

        ui["#min-precision"].select_option("0.8")
        ui["#directory-input"].set_input_files(write_dataset(tmp_path / "new", LABELS[:3], range(20, 30)))
        ui.expect_notification("Of these images, it answers")
        assert server.get_json("/v1/classes")["calibration"] == "current"


def test_a_thousand_long_names_are_searchable_and_not_truncated_on_a_phone(browser, empty_bundle_directory):
    labels = [f"Arla-Ecological-Lactose-Free-Crème-Fraîche-Family-Pack-{index}" for index in range(1000)]
    with Classifier.load(empty_bundle_directory, backend="cpu", keep_pictures=False) as classifier:
        classifier.add_folder([(make_image(label, 0, size=8), None, label) for label in labels])
    none_truncated = "items => items.length && items.every((item) => item.scrollHeight <= item.clientHeight + 1)"
    with run_server(empty_bundle_directory) as server, open_page(browser, server, PHONE, "/#tab=classes") as ui:
        ui.expect_text("#class-count", "1,000")
        assert ui["*"].count() < 1000
        assert ui["#class-list b"].evaluate_all(none_truncated)
        ui["#class-filter"].fill("777 creme fraiche")
        expect(ui["#class-list b"]).to_have_text([labels[777]])

        ui.open_tab("live")
        ui.choose_files("Try an image", make_png_files(labels[5], [0]))
        ui.expect_text("#prediction-label", labels[5])
        assert ui["#prediction-label, #corrections button"].evaluate_all(none_truncated)


def test_an_error_is_formatted_by_its_code_and_falls_back_to_the_server_text(browser, bundle_directory):
    name = "it's --a. cil b"
    cases = [
        ("name_taken", {"kind": "class", "name": name}, f"The class “{name}” already exists."),
        ("change_not_active", {"change": "1"}, "Someone has already undone that change."),
        ("a_future_code", {}, "Server text with 'quotes' and --flags."),
        ("constructor", {}, "Server text with 'quotes' and --flags."),
    ]
    with run_server(bundle_directory) as server, open_page(browser, server, path="/#tab=classes&class=fig") as ui:
        for code, fields, expected_text in cases:
            body = {"error": "Server text with 'quotes' and --flags.", "code": code, "fields": fields}
            ui.page.route(
                "**/v1/classes?label=*", lambda route, _, body=body: route.fulfill(status=400, json=body), times=1
            )
            ui.click_button("Remove class")
            ui.expect_notification(expected_text)
            ui.close_notification()


def test_the_history_describes_each_change_before_and_after_a_purge(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server, path="/#tab=more") as ui:
        server.post_json("/v1/examples", files=make_image_parts("kiwi"), label="kiwi")
        server.post_json("/v1/examples", files=make_image_parts("fig", [20]), label="fig", domain="dusk")
        example_hash = server.get_json("/v1/examples", label="kiwi")["examples"][0]["hash"]
        server.send_request("DELETE", "/v1/examples", example=example_hash)
        server.send_request("PATCH", "/v1/classes", label="egg", to="hen's egg")
        server.post_json("/v1/classes/join", label="bean", into="corn")
        server.send_request("DELETE", "/v1/domains", name="dusk")
        server.send_request("DELETE", "/v1/classes", label="kiwi")
        rows = ui["#history-list b"]
        expect(rows).to_have_text(
            [
                "Remove the class “kiwi”",
                "Remove the domain “dusk”",
                "Join the class “bean” into the class “corn”",
                "Rename the class “egg” to “hen's egg”",
                "Delete 1 image of “kiwi”",
                "Teach 1 image as “fig” in the domain “dusk”",
                "Teach 4 images as “kiwi”",
            ]
        )

        ui.click_button("Erase removed images…")
        ui.click_button("Erase", "#prompt")
        expect(rows.first).to_have_text("Erase removed images permanently")
        expect(rows.nth(1)).to_have_text("Remove an erased class")
        expect(ui["#history-list .entry"].first.get_by_role("button")).to_have_count(0)
        expect(ui["#history-list"]).not_to_contain_text("null")


def test_the_printed_address_signs_in_and_leaves_no_token_in_the_address_bar(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server, sign_in=False) as ui:
        expect(ui["#token"]).to_be_visible()
        ui.page.goto(server.login_url)
        ui.expect_text("#status", "Running")
        assert server.token not in ui.page.url


def test_an_address_with_a_wrong_token_shows_the_sign_in_form(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server, path="/?token=wrong", sign_in=False) as ui:
        ui.expect_text("#wrong", "not valid")


def test_signing_out_also_signs_out_the_other_tabs(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server) as ui:
        other_tab = ui.page.context.new_page()
        other_tab.goto(f"{server.url}/#tab=more")
        other_tab.get_by_role("button", name="Sign out").click()
        expect(ui["#token"]).to_be_visible()


def test_the_form_signs_in_and_out_of_a_read_only_replica(browser, bundle_directory):
    with (
        run_server(bundle_directory, token=TOKEN, read_only=True) as server,
        open_page(browser, server, path="/login", sign_in=False) as ui,
    ):
        ui["#token"].fill("a wrong token")
        ui.click_button("Sign in")
        ui.expect_text("#wrong", "not valid")
        ui["#token"].fill(TOKEN)
        ui.click_button("Sign in")
        ui.expect_text("#status", "Read-only")
        expect(ui["#teach-panel"]).to_be_hidden()
        ui.open_tab("more")
        ui.click_button("Sign out")
        expect(ui["#token"]).to_be_visible()


def test_the_api_docs_load_without_external_requests(browser, bundle_directory):
    with run_server(bundle_directory) as server, open_page(browser, server, path="/docs") as ui:
        expect(ui['[data-path="/v1/classify"]']).to_be_visible()


def test_another_origin_can_neither_load_a_frame_nor_undo_a_change(browser, bundle_directory, shelf_camera, tmp_path):
    script = """async url => {
        await fetch(`${url}/v1/undo`, {method: "POST", mode: "no-cors", credentials: "include"}).catch(() => {});
        const image = Object.assign(new Image(), {src: `${url}/v1/cameras/shelf/frame`});
        return image.decode().then(() => "loaded", () => "blocked");
    }"""
    camera = Camera(shelf_camera.url, name="shelf")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with run_server(bundle_directory, camera) as server, ThreadingHTTPServer(("127.0.0.1", 0), handler) as other_site:
        threading.Thread(target=other_site.serve_forever, daemon=True).start()
        server.post_json("/v1/examples", make_png("kiwi"), label="kiwi")
        wait_until(lambda: camera.health().online)
        with browser.new_page() as page:
            page.goto(server.login_url)  # Cookies ignore the port, so the other site's requests carry the session.
            page.goto(f"http://127.0.0.1:{other_site.server_port}")
            assert page.evaluate(script, server.url) == "blocked"
            assert "kiwi" in server.get_labels()

            page.goto(server.url)
            assert page.evaluate(script, server.url) == "loaded"
            assert "kiwi" not in server.get_labels()
        other_site.shutdown()
