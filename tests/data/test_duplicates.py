import cv2
import numpy as np
import pytest
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from helpers.label_sets import make_random_image
from mmpolyp.data.duplicates.fingerprints import compute_fingerprint, fingerprint_file
from mmpolyp.data.duplicates.search import find_among, find_duplicate_pairs
from mmpolyp.data.io.images import write_image


def test_fingerprint_is_invariant_to_orientation_size_brightness_and_encoding(tmp_path):
    image = make_random_image(0, (565, 485))
    blank_image = np.full_like(image, 40)
    variants = [image[::-1], image[:, ::-1], np.rot90(image), cv2.resize(image, (224, 224))]
    queries = []
    for query_image in [*variants, image // 2, make_random_image(1000), blank_image]:
        write_image(tmp_path / 'query.jpg', np.ascontiguousarray(query_image), quality=40)
        queries.append(fingerprint_file(tmp_path / 'query.jpg'))
    references = list(map(compute_fingerprint, (make_random_image(1), image, blank_image)))
    assert find_among(queries, references).tolist() == [1, 1, 1, 1, 1, -1, -1]
    assert find_among(queries, []).tolist() == [-1] * 7
    assert len(find_duplicate_pairs([])) == 0


def test_search_finds_all_duplicates_without_false_positives():
    noise = np.random.default_rng(0).normal(0, 8, (60, 80, 3))
    originals = [compute_fingerprint(make_random_image(seed)) for seed in range(1000)]
    duplicates = [
        compute_fingerprint(np.uint8((make_random_image(seed)[::-1] + noise).clip(0, 255)))
        for seed in range(300)
    ]
    expected_pairs = [[index, 1000 + index] for index in range(300)]
    assert find_duplicate_pairs(originals + duplicates).tolist() == expected_pairs
    queries = duplicates[:1] * 500 + duplicates
    assert find_among(queries, originals).tolist() == [0] * 500 + [*range(300)]


def test_large_duplicate_cluster_is_connected_by_few_pairs():
    pairs = find_duplicate_pairs([compute_fingerprint(make_random_image(0))] * 1200)
    graph = coo_matrix((np.ones(len(pairs)), pairs.T), shape=(1200, 1200))
    assert len(pairs) < 4 * 1200 and connected_components(graph, directed=False)[0] == 1


def test_search_matches_brute_force_on_similar_fingerprints():
    rng = np.random.default_rng(0)
    fingerprints = rng.normal(size=(8, 8)) + 0.19 * rng.normal(size=(700, 8, 8))
    fingerprints /= np.linalg.norm(fingerprints, axis=(1, 2), keepdims=True)
    similarities = np.einsum('aij,bij->ab', fingerprints, fingerprints)
    expected = np.argwhere(np.triu(similarities >= 0.98, 1)).tolist()
    assert len(expected) > 20
    assert sorted(find_duplicate_pairs(fingerprints, video_ids=range(700)).tolist()) == expected


def render_tissue(seed):
    """Return a BGR texture whose contrast falls with frequency, as in a real image."""
    rng = np.random.default_rng(seed)
    octaves = (rng.normal(0, 120 / size, (size, size, 1)) for size in (4, 8, 16, 32))
    grey = sum(cv2.resize(octave, (320, 256), interpolation=cv2.INTER_CUBIC) for octave in octaves)
    return (grey[..., None] + (100, 120, 170)).clip(20, 250).astype(np.uint8)


@pytest.mark.parametrize(
    'transform',
    [
        lambda image: image[13:-13, 16:-16],
        lambda image: image[25:-25, 32:-32],
        lambda image: image[:-25],
        lambda image: image[5:-20, 28:],
        lambda image: image[8:-8, 10:-10][:, ::-1],
        lambda image: cv2.putText(
            np.pad(image, ((52, 52), (300, 20), (0, 0))), 'NAME', (20, 99), 0, 1, (255,) * 3, 2
        ),
    ],
)
def test_cropped_or_padded_duplicate_matches_in_both_directions(transform):
    originals = [compute_fingerprint(render_tissue(seed)) for seed in range(40)]
    variants = [
        compute_fingerprint(np.ascontiguousarray(transform(render_tissue(seed))))
        for seed in range(20, 60)
    ]
    assert find_among(originals, variants).tolist() == [-1] * 20 + list(range(20))
    assert find_among(variants, originals).tolist() == list(range(20, 40)) + [-1] * 20
