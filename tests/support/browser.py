"""Chromium, and a page object for the server's web page."""

import base64
import json
import shutil
from contextlib import contextmanager

import pytest

from support.servers import TIMEOUT_SECONDS, make_png

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True, "color_scheme": "dark"}

_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
# Replaces the delay of each timer that the object `DELAYS` has a key for.
_REPLACE_DELAYS_SCRIPT = """{
    const originalSetTimeout = setTimeout;
    window.setTimeout = (callback, delay) => originalSetTimeout(callback, (DELAYS)[delay] ?? delay);
}"""
_SHORT_DELAYS = {300: 50, 400: 50}  # The interval between webcam captures, and the click guard.
_FRAME_INTERVAL_MS = 80  # Between the page's requests for a camera's frame.
_CREATE_DATA_TRANSFER_SCRIPT = """files => {
    const transfer = new DataTransfer();
    for (const [name, content] of files) {
        transfer.items.add(new File([Uint8Array.from(atob(content), (character) => character.charCodeAt())], name));
    }
    return transfer;
}"""


@contextmanager
def launch_chromium():
    """Yield a headless Chromium with a fake webcam, or skip the test if Chromium is not installed."""
    executable = shutil.which("chromium")
    if not executable:
        pytest.skip("needs Debian's chromium")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=_CHROMIUM_FLAGS)


def make_png_files(label, indices=range(3)):
    """Return a mapping from file name to PNG content, with one image of `label` for each of `indices`."""
    return {f"{label}-{index}.png": make_png(label, index) for index in indices}


class PageObject:
    """User actions and assertions on the page. On a phone, every click is a tap. `ui[selector]` is a locator."""

    def __init__(self, page, device):
        self.page = page
        self.is_phone = device is PHONE

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def click_element(self, locator):
        if self.is_phone:
            locator.tap()
        else:
            locator.click()

    def find_button(self, name, within="body"):
        return self[within].get_by_role("button", name=name, exact=True).first

    def click_button(self, name, within="body"):
        self.click_element(self.find_button(name, within))

    def open_tab(self, tab):
        is_always_visible = tab == "live" and not self.is_phone
        if not is_always_visible:
            self.click_element(self[f"#tab-{tab}"])

    def pick_option(self, name):
        """Type `name` in the open picker, and select the first option."""
        self["#picker-input"].fill(name)
        self.click_element(self["#picker-options button"].first)

    def select_class(self, label):
        self.click_element(self["#target-class"])
        self.pick_option(label)

    def select_domain(self, domain):
        self.click_element(self["#target-domain"])
        self.pick_option(domain)

    def choose_files(self, button_name, files):
        """Click `button_name`, and select `files`, a mapping from name to content, in the file chooser."""
        with self.page.expect_file_chooser() as chooser:
            self.click_button(button_name)
        chooser.value.set_files([{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()])

    def drop_files(self, selector, files, expected_hint):
        """Drag `files` over `selector`, check that the page shows `expected_hint`, and drop them."""
        encoded_files = [(name, base64.b64encode(content).decode()) for name, content in files.items()]
        event = {"dataTransfer": self.page.evaluate_handle(_CREATE_DATA_TRANSFER_SCRIPT, encoded_files)}
        target = self[selector].first
        expect(target).to_be_visible()  # Unlike a click, a dispatched event does not wait for visibility.
        target.dispatch_event("dragover", event)
        self.expect_text("#drop-hint", expected_hint)
        target.dispatch_event("drop", event)

    def expect_text(self, selector, text):
        expect(self[selector].first).to_contain_text(text)
        expect(self[selector].first).to_be_visible()

    def expect_notification(self, text):
        self.expect_text("#notification:not(.busy)", text)

    def close_notification(self):
        self.click_button("Close the message")


@contextmanager
def open_page(browser, server, device=DESKTOP, path="/", *, sign_in=True, shorten_delays=True, frame_interval_ms=400):
    """Yield a `PageObject` for `path` on `server`, in a new browser context that emulates `device`.

    The test fails if the page throws, violates its content security policy, contacts another origin, or is wider
    than the viewport. A long `frame_interval_ms` saves the CPU time of showing a camera's frames.
    """
    errors = []

    def record_policy_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    def record_external_request(request):
        if not request.url.removeprefix("blob:").startswith((server.url, "data:")):
            errors.append(request.url)

    with browser.new_context(**device) as context:
        if sign_in:
            context.request.get(server.login_url)  # The request shares its cookies with the context's pages.
        page = context.new_page()
        delays = {_FRAME_INTERVAL_MS: frame_interval_ms} | (_SHORT_DELAYS if shorten_delays else {})
        page.add_init_script(_REPLACE_DELAYS_SCRIPT.replace("DELAYS", json.dumps(delays)))
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_policy_violation)
        page.on("request", record_external_request)
        page.goto(server.url + path)
        try:
            page.wait_for_selector("main[inert]", state="detached")
            yield PageObject(page, device)
        finally:
            assert not errors
        assert page.evaluate("document.documentElement.scrollWidth") <= device["viewport"]["width"]
