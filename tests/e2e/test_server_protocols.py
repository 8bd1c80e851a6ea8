"""Third-party clients: Triton's on the Open Inference Protocol, and Schemathesis on the OpenAPI document."""

import base64
import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cil.runtime.camera import Camera
from support.images import make_image
from support.servers import make_image_parts, make_png, run_server, write_video

LABELS = ["corn", "apple", "fig"]
INFER_PATH = "/v2/models/cil/infer"


@pytest.fixture
def triton():
    return pytest.importorskip("tritonclient.http")


@pytest.fixture
def server(bundle_directory):
    with run_server(bundle_directory, max_body=1) as server:
        yield server


def encode_text_tensor(texts):
    return json.dumps({"inputs": [{"name": "image", "shape": [len(texts)], "datatype": "BYTES", "data": texts}]})


def test_triton_client_reads_the_metadata(triton, server):
    with triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("bundle", "1")
        assert not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_repository_index()[0]["name"] == "cil"
        output_names = [output["name"] for output in client.get_model_metadata("cil")["outputs"]]
        assert output_names == ["label", "score", "domain", "confidence"]
        assert client.get_model_config("cil")["input"] == [{"name": "image", "data_type": "TYPE_STRING", "dims": [-1]}]
        with pytest.raises(triton.InferenceServerException, match="no model 'other'"):
            client.get_model_metadata("other")


def test_triton_client_gets_the_predictions_of_the_python_api(triton, server, classifier):
    arrays = np.stack([make_image(label, 0) for label in LABELS])
    encoded_images = np.array(list(map(make_png, LABELS)), object)
    expected = classifier.classify_many(arrays)
    mixed_outputs = [
        triton.InferRequestedOutput("score", binary_data=False),
        triton.InferRequestedOutput("label"),
        triton.InferRequestedOutput("confidence"),
    ]
    with triton.InferenceServerClient(server.address) as client:
        for datatype, data, is_binary, options in [
            ("BYTES", encoded_images, True, {}),
            ("BYTES", encoded_images, True, {"request_compression_algorithm": "gzip", "model_version": "1"}),
            ("UINT8", arrays, True, {"outputs": mixed_outputs, "request_compression_algorithm": "deflate"}),
            ("UINT8", arrays, False, {"parameters": {"domain": "default"}}),
        ]:
            tensor = triton.InferInput("image", data.shape, datatype).set_data_from_numpy(data, is_binary)
            result = client.infer("cil", [tensor], request_id="7", **options)
            assert [label.decode() for label in result.as_numpy("label")] == LABELS
            assert result.as_numpy("score") == pytest.approx([prediction.score for prediction in expected])
            assert result.as_numpy("confidence") == pytest.approx([prediction.confidence for prediction in expected])
            assert result.get_response()["id"] == "7"


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_json_accepts_base64_and_gives_unknown_an_empty_label(server, prefix):
    server.post_json("/v1/examples/none", make_png("kiwi"))
    texts = [prefix + base64.b64encode(make_png(label)).decode() for label in ("fig", "kiwi")]
    output = server.post_json(INFER_PATH, encode_text_tensor(texts))["outputs"][0]
    assert output == {"name": "label", "datatype": "BYTES", "shape": [2], "data": ["fig", ""]}


def test_tensor_that_does_not_match_its_declaration_is_refused(server):
    for code, expected_text, datatype, shape, contents, binary_data in [
        ("invalid_request", "'BYTES' or 'UINT8'", "FP32", [1, 1, 3], {"data": [0.5] * 3}, b""),
        ("tensor_data_invalid", "range", "UINT8", [1, 1, 3], {"data": [0, 0, 256]}, b""),
        ("tensor_data_invalid", "integer", "UINT8", [1, 1, 3], {"data": [0.1, 0.2, 0.3]}, b""),
        ("tensor_data_invalid", "3 color channels", "UINT8", [1, 3, 2, 2], {"data": [0] * 12}, b""),
        ("tensor_too_many_images", "1,000,000,000", "BYTES", [10**9], {"data": []}, b""),
        ("tensor_size_mismatch", "(5)", "BYTES", [1], {"parameters": {"binary_data_size": 9}}, b"12345"),
        ("tensor_data_invalid", "not 5", "BYTES", [1], {"parameters": {"binary_data_size": 5}}, b"12345"),
        ("tensor_parameter_unsupported", "shared_", "BYTES", [1], {"parameters": {"shared_memory_region": "a"}}, b""),
    ]:
        header = json.dumps({"inputs": [{"name": "image", "datatype": datatype, "shape": shape} | contents]}).encode()
        headers = {"Inference-Header-Content-Length": str(len(header))}
        error = server.post_json(INFER_PATH, header + binary_data, headers=headers, status=400)
        assert error["code"] == code
        assert expected_text in error["error"]


def test_body_limit_applies_after_decompression(server):
    server.post_json(INFER_PATH, gzip.compress(bytes(2**21)), headers={"Content-Encoding": "gzip"}, status=413)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(bundle_directory, tmp_path):
    pytest.importorskip("schemathesis")
    camera = Camera(write_video(tmp_path / "fig.avi", [make_image("fig", 0)] * 25), repeat=True)
    with run_server(bundle_directory, camera) as server:
        server.post_json("/v1/examples", files=make_image_parts("kiwi"), label="kiwi")
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--header", f"Authorization: Bearer {server.token}"]
        command += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]
        command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "10", "--seed", "1"]
        command += ["--exclude-path", "/v1/events", "--suppress-health-check", "all"]  # The event stream never ends.
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        metrics = server.send_request("GET", "/metrics").text
    assert 'route="/v1/merge",status="400"' in metrics
    assert 'status="500"' not in metrics
