import numpy as np

from lit_rotinv.datasets.identity import IdentityReader, find_near_copies
from lit_rotinv.io.source import ArraySource


def compute_identity(array):
    reader = IdentityReader(ArraySource(array))
    list(reader)
    return reader.get_identity()


def test_orbit_is_invariant_under_the_eight_symmetries():
    image = np.random.default_rng(0).integers(0, 255, (3, 150, 37), np.uint8)
    copies = [np.rot90(x, count, (1, 2)) for x in (image, image[..., ::-1]) for count in range(4)]
    identities = list(map(compute_identity, copies))
    assert len({x.orbit for x in identities}) == 1 and len({x.content for x in identities}) == 8
    for other in (image[::-1], np.roll(image, 1, 2), image ^ (np.arange(37) == 5)):
        assert compute_identity(other).orbit != identities[0].orbit


def test_near_copies_exclude_similar_and_constant_images():
    rng = np.random.default_rng(0)
    images = [rng.normal(100, 30, (1, 8, 8)).repeat(4, 1).repeat(4, 2) for _ in range(30)]
    edited = images[1].copy()
    edited[:, :4, :4] += 20
    images += [images[0].mT + rng.normal(0, 1, (32, 32)), edited, 0 * edited, 0 * edited + 1]
    assert sorted(find_near_copies(list(map(compute_identity, images)))) == [(0, 30), (30, 0)]


def test_common_nodata_border_does_not_make_a_copy():
    images = np.random.default_rng(0).normal(5000, 30, (5, 1, 32, 32))
    images[:, :, :12] = np.nan
    images[4] = np.nan
    assert not find_near_copies(list(map(compute_identity, images)))
