"""Changes that are sent again with the same `Idempotency-Key` header."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import make_image_parts, make_png, run_server

KEY = {"Idempotency-Key": "one"}


@pytest.fixture
def server(empty_bundle_directory):
    with run_server(empty_bundle_directory) as server:
        yield server


def add_three_classes(server):
    for label in ("fig", "egg", "kiwi"):
        server.post_json("/v1/examples", make_png(label), label=label)


def test_concurrent_requests_with_one_key_are_applied_once(server):
    add_three_classes(server)
    with ThreadPoolExecutor(4) as pool:
        first_response, *other_responses = pool.map(lambda _: server.post_json("/v1/undo", headers=KEY), range(4))
    assert other_responses == [first_response] * 3
    assert server.get_labels() == ["egg", "fig"]
    assert server.get_json("/v1/replies/one") == {"done": True, "reply": first_response}


def test_two_servers_of_one_state_apply_a_key_once(server, empty_bundle_directory):
    add_three_classes(server)
    with run_server(empty_bundle_directory) as other_server, ThreadPoolExecutor(2) as pool:
        responses = pool.map(
            lambda client: client.send_request("POST", "/v1/undo", headers=KEY, status=None), (server, other_server)
        )
        assert sorted(response.status_code for response in responses) in ([200, 200], [200, 409])
    assert server.get_labels() == ["egg", "fig"]


def test_key_is_refused_for_another_route(server):
    add_three_classes(server)
    server.post_json("/v1/undo", headers=KEY)
    assert server.post_json("/v1/redo", headers=KEY, status=400)["code"] == "idempotency_key_reused"


@pytest.mark.parametrize(
    "make_body",
    [lambda index: {"data": make_png("fig", index)}, lambda index: {"files": make_image_parts("fig", [index])}],
    ids=["raw", "multipart"],
)
def test_key_is_accepted_for_the_same_body_and_refused_for_another(server, make_body):
    response = server.post_json("/v1/examples", **make_body(0), label="fig", headers=KEY)
    # `requests` generates a new multipart boundary each time.
    assert server.post_json("/v1/examples", **make_body(0), label="fig", headers=KEY) == response
    error = server.post_json("/v1/examples", **make_body(1), label="fig", headers=KEY, status=400)
    assert error["code"] == "idempotency_key_reused"
    assert len(server.get_json("/v1/examples")["examples"]) == 1


def test_failed_request_does_not_use_up_its_key(server):
    server.post_json("/v1/examples", b"text", label="fig", headers=KEY, status=400)
    assert server.get_json("/v1/replies/one", status=404)["code"] == "reply_not_found"
    assert server.post_json("/v1/examples", make_png("fig"), label="fig", headers=KEY)["added"] == 1


def test_response_without_a_body_is_repeated(server):
    add_three_classes(server)
    for _ in range(2):
        server.send_request("PUT", "/v1/calibration", min_confidence=0.5, headers=KEY, status=204)
    assert len(server.get_json("/v1/history")["changes"]) == 4


def test_undo_that_is_retried_after_a_restart_is_applied_once(empty_bundle_directory):
    with run_server(empty_bundle_directory) as server:
        add_three_classes(server)
        response = server.post_json("/v1/undo", headers=KEY)
    with run_server(empty_bundle_directory) as server:
        assert server.post_json("/v1/undo", headers=KEY) == response
        assert server.get_labels() == ["egg", "fig"]
        assert server.get_json("/v1/replies/one") == {"done": True, "reply": response}


def test_change_whose_response_was_never_saved_is_not_applied_again(empty_bundle_directory):
    def discard_responses(classifier):
        classifier.store.save_response = lambda *_: None  # The effect of a crash directly after the commit.

    with run_server(empty_bundle_directory, prepare=discard_responses) as server:
        add_three_classes(server)
        server.post_json("/v1/undo", headers=KEY)
    with run_server(empty_bundle_directory) as server:
        error = server.post_json("/v1/undo", headers=KEY, status=409)
        assert error["code"] == "change_already_applied"
        assert error["fields"]["change"] == server.get_json("/v1/history")["changes"][-1]["id"]
        assert server.get_labels() == ["egg", "fig"]
        assert server.get_json("/v1/replies/one") == {"done": True, "reply": None}


def test_retry_after_a_purge_does_not_restore_the_purged_example(server):
    server.post_json("/v1/examples", make_png("fig"), label="fig", headers=KEY)
    server.send_request("DELETE", "/v1/classes", label="fig")
    server.post_json("/v1/purge")
    server.post_json("/v1/examples", make_png("fig"), label="fig", headers=KEY, status=409)
    assert server.get_labels() == []


def test_upload_id_is_repeated_only_while_the_upload_can_exist(empty_bundle_directory):
    with run_server(empty_bundle_directory) as server:
        add_three_classes(server)
        upload_id = server.post_json("/v1/uploads", headers=KEY)["id"]
        assert server.post_json("/v1/uploads", headers=KEY)["id"] == upload_id
    with run_server(empty_bundle_directory) as server:
        server.get_json(f"/v1/uploads/{server.post_json('/v1/uploads', headers=KEY)['id']}")
