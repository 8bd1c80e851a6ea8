"""The manual's commands and code run as written, and its links resolve."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

from cil.cli.main import COMMANDS
from support.images import LABELS, make_image

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def read_cil_commands(page):
    lines = [line for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines]
    return [words[1:] for words in commands if words[:1] == ["cil"] and words[1] != "serve"]


def write_jpeg_files(directory, label, first_index, brightness=1.0):
    Path(directory).mkdir(parents=True)
    for index in range(3):
        Image.fromarray(make_image(label, first_index + index, brightness)).save(f"{directory}/{index}.jpg")


@pytest.mark.slow
def test_tutorial_readme_and_python_page_run_as_written(run_cli, tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cil.models.encoders.DEFAULT_ENCODER", tiny_encoder)  # Exporting a real one takes minutes.
    for label in LABELS[:5]:
        write_jpeg_files(f"train/{label}", label, 0)
        write_jpeg_files(f"test/{label}", label, 9)
        write_jpeg_files(f"cellar/{label}", label, 20, brightness=0.4)
    write_jpeg_files("mugs", "mug", 0)

    commands = read_cil_commands("docs/tutorial.md") + read_cil_commands("README.md")
    assert len(commands) > 12
    for command in commands:
        if command == ["train", "train", "--out", "run"] and Path("run").exists():
            command += ["--domain", "default"]  # The README's command follows the tutorial, which adds a domain.
        run_cli(*command)

    contents = run_cli("list", "shop", "--json").json
    assert {row["label"]: row["examples"] for row in contents["classes"]} == dict.fromkeys(LABELS[:5], 6) | {"mug": 3}
    assert [row["name"] for row in contents["domains"]] == ["default", "cellar"]
    for page in ("README.md", "docs/python.md"):
        run_cli("remove", "shop", "mug")
        exec(read_code_blocks(page, "python")[0], {})


@pytest.mark.parametrize("name", COMMANDS)
def test_command_has_help_and_is_in_the_manual(run_cli, name):
    assert f"Usage: cil {name} " in run_cli(name, "--help").stdout
    assert f"`cil {name}" in (ROOT / "docs/cli.md").read_text()


def test_version_option_prints_the_version(run_cli):
    assert re.fullmatch(r"cil \d\S*\n", run_cli("--version").stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    for target in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        file_name, _, anchor = target.partition("#")
        path = page.parent / file_name if file_name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target
