"""Installation outside the checkout: each extra does its job, and installs no other extra.

Set `CIL_TEST_INSTALLS=1` to include the large installs. They download several GB, and `ann` needs a C++ compiler.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from support.images import write_dataset
from support.servers import Client, make_png, run_process, wait_until

pytestmark = pytest.mark.slow
large_install = pytest.mark.skipif(not os.environ.get("CIL_TEST_INSTALLS"), reason="CIL_TEST_INSTALLS is not set")

ROOT = Path(__file__).parents[2]
OFFLINE_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")} | {
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_NO_INDEX": "1",
}
# The distribution whose presence shows that an extra is installed.
DISTRIBUTION_OF_EXTRA = {
    "cpu": "onnxruntime",
    "gpu": "onnxruntime-gpu",
    "openvino": "openvino",
    "tensorrt": "cuda-bindings",
    "serve": "fastapi",
    "heic": "pillow-heif",
    "ann": "hnswlib",
    "train": "torch",
}
IS_X86 = platform.machine() == "x86_64"
TOKEN = "a-token-for-the-install-test"
INDEXED_SEARCH_SCRIPT = """
import sys
from cil.runtime import Classifier
from cil.runtime.scoring import search
search.MIN_INDEXED_CLASSES = 1
with Classifier.load(sys.argv[1]) as classifier:
    classifier.classify_many([sys.argv[2]] * 2 * search.SEARCHES_BEFORE_INDEXING)
    classifier.model_cache.index_builder.wait_until_idle()
    print(classifier.classify(sys.argv[2]).label, "hnswlib" in sys.modules)
"""
# Replaces ensurepip, so that a new virtual environment gets the system's old pip and setuptools, as on Ubuntu 22.04.
ENSUREPIP_SCRIPT = """
import shutil, sys
shutil.copytree(f"{sys.base_prefix}/lib/python3.10/site-packages", f"{sys.prefix}/lib/python3.10/site-packages",
                dirs_exist_ok=True)
with open(f"{sys.prefix}/bin/pip", "w") as script:
    script.write(f"#!/bin/sh\\nexec {sys.executable} -m pip \\"$@\\"\\n")
shutil.copymode(sys.executable, script.name)
"""


def run_command(*command, exit_code=0, **options):
    """Return the command's stdout, followed by its stderr if it is expected to fail."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == exit_code, process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    return process.stdout + process.stderr if exit_code else process.stdout


def run_cil(*arguments, exit_code=0):
    environment = os.environ | {"PYTHONWARNINGS": "error::DeprecationWarning:cil"}
    return run_command("venv/bin/cil", *arguments, exit_code=exit_code, env=environment)


def install_with_pip(*arguments, env=None):
    run_command("venv/bin/pip", "install", "--no-compile", *arguments, env=env)


def install_with_uv(*arguments):
    run_command(find_uv_bin(), "pip", "install", "--python", "venv", *arguments)


def list_installed_extras():
    rows = json.loads(run_command(find_uv_bin(), "pip", "list", "--python", "venv", "--format=json"))
    names = {row["name"] for row in rows}
    return {extra for extra, distribution in DISTRIBUTION_OF_EXTRA.items() if distribution in names}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree."""
    directory = tmp_path_factory.mktemp("source") / "cil"
    shutil.copytree(ROOT, directory, ignore=shutil.ignore_patterns(".*", "build", "demo", "*.egg-info", "__pycache__"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m source"):
        run_command("git", *command.split(), cwd=directory)
    return directory


@pytest.fixture(scope="module")
def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module")
def wheel(repository):
    output_directory = repository.with_name("dist")
    run_command(find_uv_bin(), "build", "--python", sys.executable, "--wheel", "-o", output_directory, repository)
    (output_directory / ".gitignore").unlink()
    return next(output_directory.iterdir())


@pytest.fixture
def create_venv(tmp_path, monkeypatch):
    """A function that creates `venv` in the working directory, or skips the test if that Python is not on PATH."""
    monkeypatch.chdir(tmp_path)

    def create_environment(version, with_pip=False):
        python = shutil.which(f"python{version}")
        command = [python, "-m", "venv", "venv"] if with_pip else [python, "-m", "venv", "--without-pip", "venv"]
        environment = os.environ | {"PYENV_VERSION": version}
        if not python or subprocess.run(command, env=environment, capture_output=True).returncode:
            pytest.skip(f"python{version} is not on PATH")

    yield create_environment
    for name in ("venv", "wheels"):
        shutil.rmtree(tmp_path / name, ignore_errors=True)


def write_lower_bounds(wheel):
    """Write a constraints file with the oldest versions that `wheel` allows, and return the options that use it."""
    with ZipFile(wheel) as archive:
        [metadata] = (archive.read(name) for name in archive.namelist() if name.endswith("/METADATA"))
    requirements = map(Requirement, message_from_bytes(metadata).get_all("Requires-Dist"))
    pins = {
        f"{requirement.name}=={specifier.version}"
        for requirement in requirements
        for specifier in requirement.specifier
        if specifier.operator == ">="
    }
    Path("oldest.txt").write_text("\n".join(pins))
    return "--constraint", "oldest.txt"


def assert_classifies_and_learns(bundle_directory):
    assert "--domain NAME" in run_cil("add", "--help")
    assert "--out" in run_cil("train", "data", exit_code=2)
    run_cil("add", bundle_directory, "--from", write_dataset(Path("new"), ["grape"]))
    test_directory = write_dataset(Path("test"), ["fig", "grape"], [20])
    lines = run_cil("classify", bundle_directory, test_directory, "--json").splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["fig", "grape"]
    evaluation = json.loads(run_cil("eval", bundle_directory, test_directory, "--json", "--report", "report.html"))
    assert evaluation["accuracy"] == 1


def get_automatic_backend(python, bundle_directory):
    script = "import sys, cil.runtime; print(cil.runtime.Classifier.load(sys.argv[1]).backend.name, end='')"
    return run_command(python, "-c", script, bundle_directory)


def assert_serves(bundle_directory):
    log_path = Path("serve.log")
    environment = os.environ | {"CIL_TOKEN": TOKEN}
    command = ["venv/bin/cil", "serve", bundle_directory, "--port", "0"]
    with run_process(*command, log=log_path, env=environment) as process:
        wait_until(lambda: "http://" in log_path.read_text() or process.poll() is not None)
        match = re.search(r"http://[\d.:]+", log_path.read_text())
        assert match, log_path.read_text()
        client = Client(match[0], token=TOKEN)
        files = [("picture", (f"{index}.png", make_png("kiwi", index))) for index in range(6)]
        client.post_json("/v1/examples", files=files, label="kiwi")
        assert client.post_json("/v1/classify", make_png("kiwi", 20))["label"] == "kiwi"
        assert "kiwi" in [row["label"] for row in client.get_json("/v1/classes")["classes"]]
        assert client.get_json("/v2/health/ready")
        for path in ("/", "/static/page.js", "/docs", "/openapi.json", "/metrics"):
            assert client.send_request("GET", path).text


@pytest.mark.parametrize("source", ["wheel", "git_url"])
@pytest.mark.parametrize("version", ["3.10", "3.14", "3.15"])
def test_installed_package_classifies(create_venv, request, bundle_directory, dataset_directory, version, source):
    create_venv(version)
    install_with_uv(f"cil[cpu] @ {request.getfixturevalue(source)}")
    assert (
        json.loads(run_cil("classify", bundle_directory, dataset_directory / "fig/0.png", "--json"))["label"] == "fig"
    )


@pytest.mark.skipif(not IS_X86, reason="OpenVINO is installed only on x86")
def test_python_315_classifies_and_serves_without_onnxruntime(create_venv, git_url, bundle_directory):
    create_venv("3.15")
    install_with_uv(f"cil @ {git_url}")
    assert "apple" in run_cil("list", bundle_directory)
    install_with_uv(f"cil[openvino,serve] @ {git_url}")
    assert list_installed_extras() == {"openvino", "serve"}
    assert get_automatic_backend("venv/bin/python", bundle_directory) == "openvino"
    assert_classifies_and_learns(bundle_directory)
    assert_serves(bundle_directory)


def test_offline_device_with_python_310_and_numpy_1_installs_each_extra(
    create_venv, wheel, bundle_directory, run_directory, dataset_directory
):
    create_venv("3.10", with_pip=True)
    requirements = f"{wheel}[cpu,serve,tensorrt]", "numpy<2"
    run_command("venv/bin/pip", "download", "--only-binary=:all:", "-d", "wheels", *requirements)

    def install_extra(extra):
        install_with_pip("--find-links", "wheels", f"cil[{extra}]", env=OFFLINE_ENVIRONMENT)
        return list_installed_extras()

    assert install_extra("") == set()
    assert "apple" in run_cil("list", bundle_directory)
    assert run_command("venv/bin/python", "-c", "import numpy; print(numpy.__version__)").startswith("1.")
    assert 'pip install ".[cpu]"' in run_cil("classify", bundle_directory, dataset_directory, exit_code=1)
    assert 'pip install ".[cpu]"' in run_cil("export", run_directory, "--out", "again", exit_code=1)

    assert install_extra("cpu") == {"cpu"}
    assert_classifies_and_learns(bundle_directory)
    assert 'pip install ".[serve]"' in run_cil("serve", bundle_directory, exit_code=1)
    assert 'pip install ".[train]"' in run_cil("train", dataset_directory, "--out", "new-run", exit_code=1)
    assert 'pip install ".[train]"' in run_cil("export", "--empty", "--out", "again", exit_code=1)

    assert install_extra("serve") == {"cpu", "serve"}
    assert_serves(bundle_directory)

    assert install_extra("tensorrt") == {"cpu", "serve", "tensorrt"}
    run_command("venv/bin/python", "-c", "from cil.runtime.backends import cuda; cuda.import_cuda_bindings()")


def test_jetpack_6_steps_in_the_manual_install_the_package(create_venv, repository, bundle_directory, tmp_path):
    """Ubuntu 22.04 has Python 3.10, with pip 22.0.2 and setuptools 59.6 in the system and in each new venv."""
    create_venv("3.10")
    base_prefix = Path(run_command("venv/bin/python", "-c", "import sys; print(sys.base_prefix, end='')"))
    library_directory = tmp_path / "system/lib/python3.10"
    library_directory.mkdir(parents=True)
    for entry in (base_prefix / "lib/python3.10").iterdir():
        if entry.name not in ("site-packages", "ensurepip"):
            (library_directory / entry.name).symlink_to(entry)
    system_python = tmp_path / "system/bin/python3"
    system_python.parent.mkdir()
    shutil.copy(base_prefix / "bin/python3.10", system_python)
    install_with_uv(
        "--target", library_directory / "site-packages", "pip==22.0.2", "setuptools==59.6.0", "wheel==0.37.1"
    )
    (library_directory / "ensurepip.py").write_text(ENSUREPIP_SCRIPT)
    checkout = shutil.copytree(repository, tmp_path / "cil", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    bundle_directory.rename(checkout / "shop")
    environment = os.environ | {
        "PATH": f"{system_python.parent}{os.pathsep}{os.environ['PATH']}",
        "PIP_COMPILE": "0",
        "PYTHONPATH": "",
        "CUDA_VISIBLE_DEVICES": "",
    }

    [script] = re.findall(r"```sh\n(python3 -m venv.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    for step in (line for line in script.splitlines() if "JetPack 7" not in line):
        needs_gpu = "cil engine" in step
        output = run_command("bash", "-c", step, cwd=checkout, env=environment, exit_code=int(needs_gpu))
        if "-m venv" in step:
            assert run_command(checkout / ".venv/bin/pip", "--version").startswith("pip 22.0.2")
    assert "Python 3.10" in " ".join(output.split()).replace("ok ", "")
    assert "numpy 1." in output
    assert re.search(r"back end cpu +ok", output)
    shutil.rmtree(checkout / ".venv")


def test_runtime_works_with_the_oldest_allowed_versions(create_venv, wheel, bundle_directory):
    create_venv("3.10")
    install_with_uv(f"{wheel}[cpu,openvino,serve,heic]", *write_lower_bounds(wheel))
    # Otherwise "auto" would hide an OpenVINO version that does not work.
    expected_backend = get_automatic_backend(sys.executable, bundle_directory)
    assert get_automatic_backend("venv/bin/python", bundle_directory) == expected_backend
    assert_classifies_and_learns(bundle_directory)
    assert_serves(bundle_directory)


@pytest.mark.parametrize("version", ["3.10", "3.15"])
@pytest.mark.parametrize("target", ["aarch64-manylinux_2_35", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_base_install_needs_no_compiler_on_other_platforms(version, target):
    options = "--python", sys.executable, "--python-version", version, "--python-platform", target
    resolution = run_command(find_uv_bin(), "pip", "compile", ROOT / "pyproject.toml", "--only-binary=:all:", *options)
    assert "pillow==" in resolution


@large_install
@pytest.mark.parametrize("oldest", [False, True])
def test_gpu_extra_classifies(create_venv, wheel, bundle_directory, oldest):
    create_venv("3.10" if oldest else "3.14")
    install_with_uv(f"{wheel}[gpu]", *(write_lower_bounds(wheel) if oldest else ()))
    assert list_installed_extras() == {"gpu"}
    assert "CUDAExecutionProvider" in run_cil("doctor")
    assert_classifies_and_learns(bundle_directory)


@large_install
def test_ann_extra_searches_with_an_index(create_venv, wheel, bundle_directory, dataset_directory):
    create_venv("3.10")
    install_with_uv(f"{wheel}[ann]", *write_lower_bounds(wheel))
    assert list_installed_extras() == {"ann"}
    install_with_uv(f"{wheel}[cpu]", *write_lower_bounds(wheel))
    image_path = dataset_directory / "fig/0.png"
    output = run_command("venv/bin/python", "-c", INDEXED_SEARCH_SCRIPT, bundle_directory, image_path)
    assert output.split() == ["fig", "True"]


@large_install
@pytest.mark.parametrize("oldest", [False, True])
def test_train_extra_trains_and_exports_with_a_backend(
    create_venv, git_url, wheel, tiny_encoder, dataset_directory, monkeypatch, oldest
):
    monkeypatch.setenv("CIL_CACHE", "cache")
    create_venv("3.10" if oldest else "3.14")
    constraints = write_lower_bounds(wheel) if oldest else ()
    if oldest:  # The trainer's dependencies need a later numpy than the runtime's lower bound.
        Path("oldest.txt").write_text(re.sub(r"numpy==.*", "numpy<2", Path("oldest.txt").read_text()))
    install_with_uv(f"cil[train] @ {git_url}", *constraints)
    assert list_installed_extras() - {"tensorrt"} == {"train"}  # torch may depend on cuda-bindings.

    run_cil("train", dataset_directory, "--out", "run", "--encoder", tiny_encoder)
    night_directory = write_dataset(Path("night"), indices=range(10, 16), brightness=0.35)
    torchrun = "venv/bin/torchrun", "--standalone", "--nproc-per-node", 2, "--no-python"
    options = "--encoder", tiny_encoder, "--method", "s-liprompts", "--epochs", 1, "--device", "cpu"
    run_command(*torchrun, "venv/bin/cil", "train", night_directory, "--out", "prompted", *options)
    options = "--out", "results", "--encoder", tiny_encoder, "--steps", 3
    run_cil("experiment", dataset_directory, "--test", night_directory, *options)
    assert 'pip install ".[cpu]"' in run_cil("export", "run", "--out", "bundle", exit_code=1)

    install_with_uv(f"{wheel}[cpu]", *constraints)
    run_cil("export", "run", "--out", "bundle")
    assert_classifies_and_learns("bundle")


@large_install
@pytest.mark.parametrize("jetpack, version", [(6, "3.10"), (7, "3.12")])
def test_download_step_in_the_manual_finds_jetson_wheels(create_venv, wheel, tmp_path, jetpack, version):
    create_venv(version, with_pip=True)
    manual = (ROOT / "docs/deployment.md").read_text()
    [script] = re.findall(rf"```sh\n(# JetPack {jetpack}\n.*?)```", manual, re.DOTALL)
    shutil.copytree(wheel.parent, tmp_path / "dist")
    search_path = f"{tmp_path / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"
    run_command("bash", "-ec", script, cwd=tmp_path, env=os.environ | {"PATH": search_path})
    names = [path.name for path in (tmp_path / "wheels").iterdir()]
    assert all(name.endswith(("aarch64.whl", "-any.whl")) for name in names)
    assert {"onnxruntime", "cuda_bindings", "opencv_python_headless", "cil"} <= {name.split("-")[0] for name in names}
    assert any(name.startswith("numpy-1.") for name in names) is (jetpack == 6)
