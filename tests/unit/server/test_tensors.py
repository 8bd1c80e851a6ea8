"""Parsing of Open Inference Protocol requests."""

import base64
import json

import numpy as np
import pytest

from cil.runtime.errors import DataError
from cil.runtime.server.tensors import parse_inference_request
from support.images import make_image

CONTENT = bytes(range(256)) * 2


def parse_text_element(text):
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [text]}
    _, (image,) = parse_inference_request(json.dumps({"inputs": [tensor]}).encode(), None)
    return image


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", [(-1,), (200, 200, 3)], ids=["flat", "nested"])
def test_long_json_tensor_is_parsed_completely(shape, indent):
    pixels = make_image("fig", 0, size=200)
    tensor = {"name": "image", "shape": [200, 200, 3], "datatype": "UINT8", "data": pixels.reshape(shape).tolist()}
    body = json.dumps({"inputs": [tensor], "id": "7"}, indent=indent).encode()
    request, (image,) = parse_inference_request(body, None)
    assert request.id == "7"
    np.testing.assert_array_equal(image, pixels)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(base64.b64encode(CONTENT).decode(), id="standard"),
        pytest.param(base64.encodebytes(CONTENT).decode(), id="line breaks"),
        pytest.param(base64.urlsafe_b64encode(CONTENT).decode().rstrip("="), id="URL-safe without padding"),
        pytest.param("data:image/png;base64," + base64.b64encode(CONTENT).decode(), id="data URL"),
    ],
)
def test_every_base64_variant_is_decoded(text):
    assert parse_text_element(text) == CONTENT


@pytest.mark.parametrize("text", ["file:photo.jpg", "photos/a.jpg", "data:text/plain,hello", "é", 7, None])
def test_element_that_is_not_base64_is_refused(text):
    with pytest.raises(DataError) as error:
        parse_text_element(text)
    assert error.value.code == "tensor_data_invalid"
