"""The scheduler and the cluster, on steps whose time is a plain formula."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npucc.tools.studies.serving.cluster import CacheLink, Cluster, Replica
from npucc.tools.studies.serving.measuring import Measurements
from npucc.tools.studies.serving.options import Serving
from npucc.tools.studies.serving.requests import Request
from npucc.tools.studies.serving.scheduler import Scheduler
from npucc.tools.studies.validation.suites import validate


def served(requests, blocks=1000, link=None, **options):
    """Every step takes a second. Gives the measurements, the cluster and each step's tokens."""
    serving, steps, measured = Serving(block_size=4, **options), [], Measurements(True)

    def step(scheduled):
        steps.append({sequence.number: count for sequence, count in scheduled})
        return 1.0

    def replicas(count):
        return [Replica(Scheduler(serving, blocks, 0), step) for _ in range(count)]

    groups = replicas(serving.data_parallel_size), replicas(serving.prefill_replicas)
    cluster = Cluster(serving, 10_000, *groups, link)
    cluster.serve(requests, measured)
    return measured, cluster, steps


def test_decodes_go_first_and_a_prompt_takes_the_rest_of_the_budget():
    measured, _, steps = served([Request(0, 3, 4), Request(0.5, 20, 1)], max_num_batched_tokens=8)
    assert steps == [{0: 3}, {0: 1, 1: 7}, {0: 1, 1: 7}, {0: 1, 1: 6}]
    assert measured.details()["ttfts"] == [1, 3.5]


def test_a_preempted_request_finds_its_own_blocks_again():
    requests = [Request(0, 8, 6), Request(0, 8, 6)]
    recomputed = {}
    for caches in (True, False):
        _, cluster, steps = served(requests, blocks=7, enable_prefix_caching=caches)
        assert cluster.replicas[0].scheduler.preemptions == 1
        recomputed[caches] = steps[-1][1]
    assert recomputed == {True: 13 - 8, False: 13}


def test_a_prefix_hit_leaves_the_last_token():
    *_, steps = served([Request(t, 8, 1, "ab", 4) for t in (0, 5)] + [Request(9, 9, 1, "ac", 4)])
    assert steps == [{0: 8}, {1: 4}, {2: 5}]


def test_the_lowest_priority_goes_first():
    requests = [Request(0, 4, 1, priority=priority) for priority in (2, 3, 1)]
    *_, steps = served(requests, max_num_seqs=1, scheduling_policy="priority")
    assert [next(iter(step)) for step in steps] == [2, 0, 1]


def test_speculation_yields_the_expected_tokens_a_step():
    *_, steps = served([Request(0, 4, 3000)], num_speculative_tokens=3, acceptance_rate=0.7)
    assert 3000 / len(steps) == pytest.approx((1 - 0.7**4) / (1 - 0.7), rel=0.05)


def test_a_cache_crosses_the_link_before_the_first_token():
    measured, cluster, _ = served(
        [Request(0, 16, 2)], link=CacheLink(0.5, 0.25), prefill_replicas=1
    )
    assert (measured.details()["ttfts"], cluster.sent_blocks) == ([1 + 4 * 0.5 + 0.25 + 1], 4)


def test_the_prefix_router_goes_where_the_blocks_are():
    requests = [Request(3 * n, 9, 1, "a", 8) for n in range(4)]
    hits = {}
    for router in ("round-robin", "prefix"):
        _, cluster, _ = served(requests, data_parallel_size=2, router=router)
        hits[router] = sum(each.scheduler.hit_tokens for each in cluster.replicas)
    assert hits == {"round-robin": 16, "prefix": 24}


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40), st.integers(0, 20)), min_size=1),
    st.integers(2, 20),
    st.fixed_dictionaries(
        {
            "max_num_batched_tokens": st.integers(1, 50),
            "max_num_seqs": st.integers(1, 5),
            "max_concurrency": st.sampled_from([None, 1, 3]),
            "enable_chunked_prefill": st.booleans(),
            "scheduler_reserve_full_isl": st.booleans(),
            "scheduling_policy": st.sampled_from(["fcfs", "priority"]),
            "data_parallel_size": st.integers(1, 2),
            "prefill_replicas": st.integers(0, 2),
        }
    ),
    st.sampled_from([{}, {"num_speculative_tokens": 2, "acceptance_rate": 0.5}]),
)
def test_every_request_ends_and_every_block_comes_back(rows, blocks, options, drafts):
    requests = [Request(t, p, n, "ab"[: p % 3], 5, n % 3) for t, p, n in sorted(rows)]
    measured, cluster, steps = served(requests, blocks, CacheLink(0.3, 0.1), **options, **drafts)
    details, figures = measured.details(), measured.figures(Serving())
    assert figures["completed"] + figures["failed"] == len(requests)
    assert figures["total_output_tokens"] == sum(details["output_lens"])
    assert all(sum(step.values()) <= options["max_num_batched_tokens"] for step in steps)
    for replica in (*cluster.replicas, *cluster.prefillers):
        assert replica.scheduler.pool.free_count == blocks - 1
    gaps_ms = [1000 * gap for own in details["itls"] for gap in own] or [0]
    assert figures["p99_itl_ms"] == pytest.approx(np.percentile(gaps_ms, 99))


def test_the_measured_runs_of_vllm_are_reproduced():
    (suite,) = validate(["vllm"], ["rtx*"]).to_dict()["suites"]
    assert [mean["passed"] for mean in suite["means"]] == [True, True]
