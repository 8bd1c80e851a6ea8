"""Which clients may call which routes, and how a browser signs in and out."""

import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urljoin

import pytest
import requests
from fastapi.routing import iter_route_contexts

from support.images import LABELS
from support.servers import TOKEN, Client, make_image_parts, make_png, run_serve_command, run_server

PUBLIC_ROUTES = {
    "GET /healthz",
    "GET /readyz",
    "GET /v2/health/live",
    "GET /v2/health/ready",
    "GET /login",
    "POST /login",
}
LOOPBACK_ROUTES = {
    "POST /v1/classify",
    "POST /v1/classify/many",
    "POST /v1/classify/boxes",
    "GET /metrics",
    "GET /v2",
    "POST /v2/repository/index",
    *(
        f"{method} /v2/models/x{version}{suffix}"
        for version in ("", "/versions/x")
        for method, suffix in [("GET", ""), ("GET", "/config"), ("GET", "/ready"), ("POST", "/infer")]
    ),
}


@pytest.fixture
def server(bundle_directory):
    with run_server(bundle_directory) as server:
        yield server


@pytest.fixture
def browser():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def list_open_routes(server, client):
    """Call every route of the application, documented or not, and return those that do not answer 401."""
    routes = {("GET", "/static/index.html"), ("GET", "/static-offline-docs/swagger-ui.css"), ("GET", "/unknown")}
    for route in iter_route_contexts(server.service.config.app.routes):
        routes.update((method, re.sub(r"\{\w+\}", "x", route.path)) for method in route.methods or ())
    assert {("GET", "/v1/backup"), ("GET", "/session"), ("GET", "/openapi.json")} <= routes
    with requests.Session() as session:
        session.trust_env = False
        session.headers.update(client.headers)
        return {
            f"{method} {path}"
            for method, path in routes
            if session.request(method, client.url + path, allow_redirects=False, stream=True).status_code != 401
        }


def format_cookie_header(browser):
    (cookie,) = browser.cookies
    return {"Cookie": f"{cookie.name}={cookie.value}"}


def test_generated_token_protects_every_route_but_classification_health_and_metrics(server):
    assert list_open_routes(server, Client(server.url)) == PUBLIC_ROUTES | LOOPBACK_ROUTES


@pytest.mark.parametrize("token", [None, TOKEN[:-1] + "é"])
def test_configured_token_protects_every_route_but_the_probes(bundle_directory, token):
    with run_server(bundle_directory, token=TOKEN) as server:
        client = Client(server.url, token)
        assert list_open_routes(server, client) == PUBLIC_ROUTES
        assert set(filter(None, client.get_json("/healthz").values())) == {"ok"}
        assert server.get_json("/healthz", headers={"Host": "shop.example"})["bundle"]["name"] == "bundle"


def test_local_client_without_the_token_can_classify_but_not_download_or_erase_the_state(server):
    server.post_json("/v1/examples", files=make_image_parts("kiwi"), label="kiwi")
    client = Client(server.url)
    assert client.post_json("/v1/classify", make_png("kiwi"))["label"] == "kiwi"
    assert client.get_json("/healthz")["bundle"]["name"] == "bundle"
    assert client.get_json("/v1/backup", status=401)["code"] == "token_required"
    client.send_request("DELETE", "/v1/classes", label="kiwi", status=401)
    client.post_json("/v1/purge", status=401)
    assert "kiwi" in server.get_labels()


def test_token_in_the_query_opens_no_api_route(server):
    Client(server.url).get_json("/v1/classes", token=server.token, status=401)


def test_sign_in_body_is_small(server):
    Client(server.url).post_json("/login", {"token": "x" * 5000}, status=413)


@pytest.mark.parametrize("host", ["rebound.example", "localhost.example:80"])
def test_foreign_host_needs_the_token_even_to_classify(server, host):
    client = Client(server.url)
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert client.post_json("/v1/classify", make_png("fig"), headers=headers, status=403)["code"] == "host_not_allowed"
    client.get_json("/v1/classes", headers=headers, status=403)
    client.post_json("/v1/examples", make_png("kiwi"), label="kiwi", headers=headers, status=403)
    assert client.get_json("/healthz", headers=headers)["bundle"] is None
    server.get_json("/v1/classes", headers=headers)


def test_every_loopback_name_is_a_local_host(server):
    for host in ("localhost:9", "[::1]:8000", "127.0.0.1"):
        headers = {"Host": host, "Origin": f"http://{host}"}
        Client(server.url).post_json("/v1/classify", make_png("fig"), headers=headers)


def test_other_web_sites_can_neither_read_nor_change_anything(server):
    for headers in (
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert server.get_json("/v1/classes", headers=headers, status=403)["code"] == "cross_site_request"
        server.post_json("/v1/examples", make_png("kiwi"), label="kiwi", headers=headers, status=403)
    assert server.get_labels() == list(LABELS)


def test_other_web_sites_can_link_to_the_page_but_not_embed_it(server):
    response = server.send_request("GET", "/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


@pytest.mark.slow
def test_printed_address_signs_the_browser_in_and_the_token_then_leaves_the_address(bundle_directory, browser):
    with run_serve_command(bundle_directory) as server:
        startup_log = server.log.read_text()
        response = browser.get(re.search(r"at (http\S+)", startup_log)[1])
        assert response.status_code == 200
        assert response.url == f"{server.url}/"
        assert browser.get(f"{server.url}/v1/classes").status_code == 200
        assert Path(re.search(r"Token file: (.+)", startup_log)[1]).read_text().strip() == server.token
        assert server.log.read_text() == startup_log


@pytest.mark.slow
def test_configured_token_is_not_printed(bundle_directory):
    with run_serve_command(bundle_directory, CIL_TOKEN=TOKEN) as server:
        server.get_json("/v1/classes")
        assert TOKEN not in server.log.read_text()


@pytest.mark.parametrize("token", ["", "wrong"])
def test_address_with_a_wrong_token_shows_the_sign_in_form(server, browser, token):
    response = browser.get(f"{server.url}/?token={token}")
    assert (response.status_code, response.url) == (401, f"{server.url}/#wrong")
    assert not browser.cookies


def test_signing_out_revokes_copies_of_the_cookie_but_no_other_session(bundle_directory, browser):
    with run_server(bundle_directory, token=TOKEN) as server:
        client = Client(server.url)
        browser.post(f"{server.url}/login", {"token": TOKEN})
        other_cookie = format_cookie_header(browser)
        browser.cookies.clear()
        browser.post(f"{server.url}/login", {"token": TOKEN})
        copied_cookie = format_cookie_header(browser)
        client.get_json("/v1/classes", headers=copied_cookie)
        browser.post(f"{server.url}/logout")
        client.get_json("/v1/classes", headers=copied_cookie, status=401)
        client.get_json("/v1/classes", headers=other_cookie)


def test_token_sessions_and_revocations_survive_a_restart(bundle_directory, browser):
    with run_server(bundle_directory) as first_server:
        browser.get(first_server.login_url)
        revoked_cookie = format_cookie_header(browser)
        browser.post(f"{first_server.url}/logout")
        browser.get(first_server.login_url)
    with run_server(bundle_directory) as server:
        assert server.token == first_server.token
        Client(server.url).get_json("/v1/classes", headers=format_cookie_header(browser))
        Client(server.url).get_json("/v1/classes", headers=revoked_cookie, status=401)


def test_signing_out_ends_the_sessions_event_stream(server, browser, monkeypatch):
    monkeypatch.setattr("cil.runtime.server.events._HEARTBEAT_INTERVAL_SECONDS", 0.05)
    browser.get(server.login_url)
    events = Client(server.url).stream_events(headers=format_cookie_header(browser))
    browser.post(f"{server.url}/logout")
    heartbeats = (kind for kind, _ in events if kind == "heartbeat")
    assert len(list(zip(range(200), heartbeats, strict=False))) < 200


def test_two_servers_on_one_host_keep_separate_tokens_and_sessions(server, empty_bundle_directory, browser):
    with run_server(empty_bundle_directory) as other_server:
        Client(other_server.url, server.token).get_json("/v1/classes", status=401)
        browser.get(server.login_url)
        assert browser.get(f"{other_server.url}/v1/classes").status_code == 401
        browser.get(other_server.login_url)
        assert browser.get(f"{server.url}/v1/classes").status_code == 200


def test_documentation_refers_only_to_urls_below_a_proxys_prefix(server):
    prefix = f"{server.url}/cil/"
    html = server.send_request("GET", "/docs").text
    references = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", html)
    assert len(references) == 4
    for reference in references:
        url = urljoin(f"{prefix}docs", reference)
        assert url.startswith(prefix)
        server.send_request("GET", "/" + url.removeprefix(prefix))
    (api_server,) = server.get_json("/openapi.json")["servers"]
    assert urljoin(f"{prefix}openapi.json", api_server["url"]) == prefix


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificate_enables_https_and_a_secure_cookie(bundle_directory, tmp_path, browser):
    certificate = tmp_path / "certificate.pem"
    key = tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=cil -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    browser.verify = str(certificate)
    with run_server(bundle_directory, token=TOKEN, certificate=certificate, key=key) as server:
        assert "Classes" in browser.post(f"{server.url}/login", {"token": TOKEN}).text
        (cookie,) = browser.cookies
        assert cookie.secure
        assert TOKEN not in cookie.value
        assert "Sign in" in browser.post(f"{server.url}/logout").text
        assert not browser.cookies
        assert "Sign in" in browser.get(f"{server.url}/login").text
        browser.close()
