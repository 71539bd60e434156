from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedveil.secagg import fixed_point, shamir
from fedveil.secagg.fixed_point import OutOfRange, decode_weighted_mean, encode_weighted
from fedveil.secagg.limits import MAX_SITES, MAX_UPDATE, MAX_WEIGHT, least_threshold
from fedveil.wire import ProtocolError
from support.secure_sum import STAGES, Sum

WIDE = [100, 1_000, 50_000, 10_000_000, 731, 2_500_000]


@pytest.mark.parametrize("weights", [WIDE, [100] * 6, [10_000_000] * 6], ids=["mixed", "small", "large"])
@pytest.mark.parametrize("dropout", [0, 3])
@pytest.mark.parametrize("stage", [None, *STAGES])
def test_the_secure_result_is_weighted_fedavg(weights, dropout, stage):
    updates = np.random.default_rng(0).normal(size=(6, 500)).astype(np.float32)
    run = Sum(list(map(encode_weighted, updates, weights)), {dropout: stage} if stage else {})
    total = run.total()

    # A site that drops out after sending its vector is still in the sum.
    included = [site for site in range(6) if site != dropout or stage in (None, "confirm", "unmask")]
    assert run.server.survivors == included
    plain = np.average(updates[included].astype(float), axis=0, weights=np.array(weights)[included])
    np.testing.assert_allclose(decode_weighted_mean(total, len(included)), plain, rtol=0, atol=1e-6)


@given(st.lists(st.sampled_from([None] * 12 + STAGES), min_size=3, max_size=10))
def test_any_pattern_of_dropouts_gives_the_exact_sum_or_an_error(pattern):
    vectors = np.random.default_rng(0).integers(2**64, size=(len(pattern), 5), dtype=np.uint64)
    run = Sum(list(vectors), {site: stage for site, stage in enumerate(pattern) if stage})
    if pattern.count(None) < least_threshold(len(pattern)):
        with pytest.raises(ProtocolError, match="are needed"):
            run.total()
    else:
        included = [stage in (None, "confirm", "unmask") for stage in pattern]
        np.testing.assert_array_equal(run.total(), vectors[included].sum(0))


def test_a_masked_vector_looks_uniform_and_is_new_each_time():
    runs = [Sum([np.zeros(20_000, np.uint64)] * 4) for _ in range(2)]
    for run in runs:
        run.survivors()
    assert runs[0].masked[0] != runs[1].masked[0]
    assert stats.chisquare(np.bincount(np.frombuffer(runs[0].masked[0], np.uint8))).pvalue > 1e-9


def test_a_large_weight_carries_no_low_bits_of_the_update():
    first, second = (encode_weighted(np.array([-0.25 + low, 0.5 + low]), MAX_WEIGHT) for low in (0, 2.0**-24))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sum_does_not_overflow(sign):
    largest = encode_weighted(np.array([sign * float(MAX_UPDATE)]), MAX_WEIGHT)
    assert decode_weighted_mean(largest * np.uint64(MAX_SITES), MAX_SITES) == [sign * MAX_UPDATE]


@pytest.mark.parametrize(("value", "weight"), [(64.01, 1), (np.nan, 1), (-np.inf, 1), (0, 0), (0, MAX_WEIGHT + 1)])
def test_out_of_range_is_an_error(value, weight):
    with pytest.raises(OutOfRange):
        encode_weighted(np.array([value], float), weight)


@pytest.mark.parametrize("total", [[1.0, 0.0], [1.0, -5.0], [1e6, 4.0]])
def test_a_sum_that_honest_sites_cannot_make_is_refused(total):
    with pytest.raises(OutOfRange):
        decode_weighted_mean(fixed_point.encode(np.array(total)), 4)


@pytest.mark.parametrize("secret", [bytes(32), b"\xff" * 32, bytes(range(32))])
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret):
    shares = shamir.split(secret, 3, range(5))
    for size in (2, 3, 4):
        for holders in combinations(shares, size):
            assert (shamir.combine({holder: shares[holder] for holder in holders}) == secret) == (size >= 3)


@pytest.mark.parametrize(("sites", "threshold"), [(3, 3), (4, 3), (6, 5), (16, 11), (100, 67)])
def test_thresholds(sites, threshold):
    assert least_threshold(sites) == threshold
