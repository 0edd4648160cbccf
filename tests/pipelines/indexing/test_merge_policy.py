"""The choice of files to merge, on simulated file lists."""

import numpy as np
import pytest

from cbir.pipelines.indexing.merge_policy import MAX_SEGMENT_FILE_COUNT, choose_files_to_merge
from cbir.store.file_list import ListedFile, encode_deletion_vector
from cbir.store.segments import SegmentKey

SEGMENT_COUNT, SEGMENT_SIZE = 40, 1000


def create_file(key, run_index, row_count):
    return ListedFile(f"{key}-{run_index}", "vectors", key.cluster, row_count, 0, key.number)


def delete_random_rows(rng, file, fraction):
    row_indices = np.flatnonzero(rng.random(file.row_count) < fraction)
    return file.delete_rows(encode_deletion_vector(file.row_count, row_indices))


def count_live_rows(segments):
    return sum(file.live_count for files in segments.values() for file in files)


def simulate_replacements(fraction, run_count):
    """Yield each run's segments, and its written rows per replaced row."""
    rng = np.random.default_rng(0)
    keys = [SegmentKey(cluster, 0) for cluster in range(SEGMENT_COUNT)]
    segments = {key: [create_file(key, 0, SEGMENT_SIZE)] for key in keys}
    for run_index in range(1, run_count + 1):
        previous_count = count_live_rows(segments)
        for files in segments.values():
            marked_files = [delete_random_rows(rng, file, fraction) for file in files]
            files[:] = [file for file in marked_files if file.live_count]
        change_count = previous_count - count_live_rows(segments)
        counts = rng.multinomial(change_count, [1 / len(keys)] * len(keys)).tolist()
        new_counts = dict(zip(keys, counts, strict=True))
        merged_files = set(choose_files_to_merge(segments, new_counts, change_count))
        written_count = 0
        for key, files in segments.items():
            row_count = new_counts[key] + sum(
                f.live_count for f in merged_files.intersection(files)
            )
            files[:] = [file for file in files if file not in merged_files]
            files += [create_file(key, run_index, row_count)] if row_count else []
            written_count += row_count
        yield segments, written_count / change_count


def test_each_run_until_a_retraining_stays_within_the_budget():
    assert max(ratio for _, ratio in simulate_replacements(0.01, 50)) <= 2.4


@pytest.mark.parametrize("fraction", [0.0005, 0.05])
def test_files_and_deleted_rows_stay_bounded(fraction):
    ratios = []
    for segments, ratio in simulate_replacements(fraction, 100):
        ratios.append(ratio)
        for files in segments.values():
            assert len(files) <= MAX_SEGMENT_FILE_COUNT
            assert sum(f.deleted_count for f in files) <= sum(f.live_count for f in files)
    assert np.mean(ratios) < 4
