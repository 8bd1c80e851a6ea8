"""`cil suggest` and `suggest`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cil.runtime import DataError, Prediction, suggest
from cil.runtime.scoring.selection import select_informative
from support.images import LABELS, make_image, write_dataset
from support.servers import write_video


def test_low_confidence_ranks_first_and_near_duplicates_rank_last():
    predictions = [Prediction(None, 0, "", (), confidence) for confidence in (0.99, 0.1, 0.2, 0.6, 1, 1)]
    angles = np.array([2, 0, 0.01, 1, 1.001, 3])
    embeddings = np.column_stack([np.cos(angles), np.sin(angles)])
    assert select_informative(predictions, embeddings, 9) == [1, 3, 0, 5, 2, 4]


def test_suggest_returns_the_requested_number_of_images(classifier):
    assert len(suggest(classifier, [make_image(label, 30) for label in LABELS], 2).chosen) == 2


def test_count_below_one_is_refused(classifier):
    with pytest.raises(DataError) as error_info:
        suggest(classifier, [make_image("fig", 30)], 0)
    assert error_info.value.code == "suggestion_count_invalid"


def test_unknown_classes_rank_first_and_copies_and_examples_are_skipped(
    run_cli, bundle_directory, dataset_directory, tmp_path
):
    pool = write_dataset(tmp_path / "pool", LABELS, range(20, 24))
    write_dataset(pool, ["s1", "s2"], [0])
    shutil.copyfile(pool / "s1/0.png", pool / "s1/copy.png")
    (pool / "bad.jpg").touch()
    result = run_cli("suggest", bundle_directory, pool, dataset_directory / "fig", "--count", 99, "--json", exit_code=1)
    rows = result.json_lines
    assert len(rows) == 26
    assert "[stored_examples_skipped] Skipped 8 images" in result.stderr
    assert f"[image_empty] {pool / 'bad.jpg'}" in result.stderr
    assert {Path(row["path"]).parent.name for row in rows[:3]} >= {"s1", "s2"}
    assert rows[0] == run_cli("classify", bundle_directory, rows[0]["path"], "--json").json


def test_empty_bundle_selects_one_frame_of_each_scene(run_cli, empty_bundle_directory, tmp_path):
    labels = ("fig", "egg", "corn")
    frames = [make_image(label, 0, 1 - index / 200) for label in labels for index in range(8)]
    video = write_video(tmp_path / "belt.avi", frames, rate=4)
    output_directory = tmp_path / "out"
    rows = run_cli(
        "suggest", empty_bundle_directory, video, "--count", 3, "--out", output_directory, "--json"
    ).json_lines
    scene_indices = [int(row["time"] // 2) for row in rows]
    assert sorted(scene_indices) == [0, 1, 2]
    for scene_index, path in zip(scene_indices, sorted(output_directory.iterdir()), strict=True):
        assert np.abs(np.asarray(Image.open(path), int) - make_image(labels[scene_index], 0)).mean() < 15

    result = run_cli("suggest", empty_bundle_directory, video, "--out", output_directory, exit_code=2)
    assert "[output_directory_not_empty]" in result.stderr
