"""A server whose state is deleted or corrupted keeps classifying, refuses changes, and recovers."""

from pathlib import Path

import pytest

from support.servers import make_png, run_server, wait_until


@pytest.mark.parametrize(
    "destroy_file",
    [Path.unlink, lambda path: path.write_bytes(b"x" * 5000), lambda path: path.write_bytes(b"")],
    ids=["deleted", "corrupt", "empty"],
)
@pytest.mark.slow
def test_server_keeps_its_classes_while_its_state_is_lost(bundle_directory, destroy_file):
    with run_server(bundle_directory) as server:
        server.post_json("/v1/examples", make_png("grape"), label="grape")
        state = Path(server.get_json("/v1/classes")["state"])
        content = state.read_bytes()
        destroy_file(state)
        wait_until(lambda: server.get_json("/healthz")["status"] == "degraded")
        assert state.name in server.get_json("/healthz")["state_error"]
        assert server.post_json("/v1/classify", make_png("grape"))["label"] == "grape"
        assert "grape" in server.get_labels()
        assert "cil restore" in server.post_json("/v1/examples", make_png("hazel"), label="hazel", status=503)["error"]
        state.write_bytes(content)
        wait_until(lambda: server.get_json("/healthz")["status"] == "ok")
