"""The GPU path. Without a GPU it runs on the device "cpu:0", which cbir does not take for a CPU."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.features import resolve_extractor
from cbir.features.neural import vision
from cbir.features.neural.vision import VisionModel
from tests.photos import generate_photo
from tests.two_tower_models import import_libraries, save_two_tower_model

IMAGES = [generate_photo(seed) for seed in range(5)]


@pytest.fixture
def extractor(tmp_path):
    return resolve_extractor(save_two_tower_model(tmp_path / "model"))


@pytest.fixture
def cpu_descriptors(extractor, monkeypatch):
    monkeypatch.setattr(vision, "select_device", lambda: "cpu")
    return extractor.describe_images(IMAGES)


@pytest.fixture
def gpu_batches(cpu_descriptors, monkeypatch):
    """Select the GPU path, and list (image count, uses half precision) for this process's runs."""
    device = "cuda" if import_libraries()[0].cuda.is_available() else "cpu:0"
    batches, run_batch = [], VisionModel.run_batch

    def record_batch(model, resized_images, uses_half_precision=False):
        batches.append((len(resized_images), uses_half_precision))
        return run_batch(model, resized_images, uses_half_precision)

    monkeypatch.setattr(vision, "select_device", lambda: device)
    monkeypatch.setattr(VisionModel, "run_batch", record_batch)
    vision.is_half_precision_accurate.cache_clear()
    return batches


def test_half_precision_is_close_and_independent_of_batch(extractor, cpu_descriptors, gpu_batches):
    descriptors = extractor.describe_images(IMAGES)
    assert gpu_batches[-1] == (extractor.batch_size, True)
    assert (descriptors * cpu_descriptors).sum(1).min() > 0.999
    np.testing.assert_array_equal(extractor.describe_images(IMAGES[:2:-1]), descriptors[:2:-1])


def test_inaccurate_model_runs_in_float32(extractor, cpu_descriptors, gpu_batches, monkeypatch):
    monkeypatch.setattr(vision, "MIN_HALF_PRECISION_COSINE", 1.1)
    np.testing.assert_allclose(extractor.describe_images(IMAGES), cpu_descriptors, atol=1e-5)
    assert gpu_batches[-1] == (extractor.batch_size, False)


def test_overflowed_image_is_rerun_in_float32(extractor, cpu_descriptors, gpu_batches, monkeypatch):
    assert vision.is_half_precision_accurate(extractor.model)
    run_batch = VisionModel.run_batch

    def overflow_one_row(model, resized_images, uses_half_precision=False):
        descriptors = run_batch(model, resized_images, uses_half_precision)
        if uses_half_precision:
            descriptors[2] = np.nan
        return descriptors

    monkeypatch.setattr(VisionModel, "run_batch", overflow_one_row)
    np.testing.assert_allclose(extractor.describe_images(IMAGES)[2], cpu_descriptors[2], atol=1e-5)


@pytest.mark.parametrize("is_container", [False, True])
def test_workers_use_the_model_of_the_driver(
    extractor, gpu_batches, small_collection, tmp_path, is_container
):
    source = small_collection[0]
    if is_container:
        source = shutil.make_archive(tmp_path / "photos", "tar", source)
    index_directory = tmp_path / "index"
    cbir.build(source, index_directory, features=extractor.name, workers=2)
    assert (extractor.batch_size, True) in gpu_batches

    gpu_batches.clear()
    cbir.batch(index_directory, source, tmp_path / "hits", k=1, workers=2)
    assert set(gpu_batches) == {(extractor.batch_size, True)}
    hits = pq.read_table(tmp_path / "hits").to_pydict()
    assert (hits["query"], set(hits["distance"]), len(hits["path"])) == (hits["path"], {0}, 60)
