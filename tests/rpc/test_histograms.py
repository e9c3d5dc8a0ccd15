"""Our histograms against those of prometheus_client."""

from concurrent.futures import ThreadPoolExecutor

import prometheus_client
from hypothesis import given
from hypothesis import strategies as st

from gradserve_server.histograms import Histogram

BOUNDS = (0.000025, 0.5, 1, 64)
OURS = Histogram("ours", "", ["model"], BOUNDS)
THEIRS = prometheus_client.Histogram("theirs", "", ["model"], buckets=BOUNDS, registry=None)


def samples(histogram):
    (family,) = histogram.collect()
    found = [(one.name.removeprefix(family.name), sorted(one.labels.items()), one.value) for one in family.samples]
    return sorted(one for one in found if one[0] != "_created")


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(BOUNDS) | st.floats(0, 100)), min_size=1))
def test_the_same_observations_give_the_same_series(observations):
    for model, value in observations:
        for histogram in (OURS, THEIRS):
            histogram.labels(model).observe(value)
    assert samples(OURS) == samples(THEIRS)


def test_threads_lose_no_observation():
    series = Histogram("shared", "", [], BOUNDS).labels()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [series.observe(1) for _ in range(100_000)], range(4)))
    assert (series.counts, series.total) == ([0, 0, 400_000, 0, 0], 400_000)
