"""`cil train` and `cil export` as processes, including what they print as the interpreter exits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_train_and_export_print_no_third_party_output(tiny_encoder, dataset_directory, tmp_path):
    environment = os.environ | {"CIL_CACHE": str(tmp_path / "cache")}  # An empty cache makes the export trace graphs.
    for arguments in (
        ["train", dataset_directory, "--out", tmp_path / "run", "--encoder", tiny_encoder],
        ["export", tmp_path / "run", "--out", tmp_path / "bundle", "--precision", "fp32"],
    ):
        command = [Path(sys.executable).with_name("cil"), *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
        assert result.stderr == ""
        assert result.returncode == 0
