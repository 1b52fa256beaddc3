"""The watch and the policy, on simulated steps."""

import numpy as np
import pytest

from paceline.data.loading.partition import partition
from paceline.health import probes
from paceline.health.monitor import HealthMonitor
from paceline.health.options import StepTimes
from paceline.health.phases import Phases
from paceline.health.policy import ExcludeNode, Option, Policy, Rebalance
from paceline.health.probes import ProbeResults
from paceline.health.responder import Prices, Responder
from paceline.spec.cluster.layout import Layout


class Job:
    """Four data ranks on a node each. An example takes a healthy one 0.1 s."""

    def __init__(self, examples, share_left=None):
        self.examples, self.speeds, self.events, self.number = examples, None, [], 0
        self.watch = HealthMonitor(Layout(dp=4), 1, self.report)
        prices = Prices(None, 30.0)
        self.responder = Responder(
            self.watch, self.report, None, lambda: prices, lambda: share_left, None
        )

    def report(self, name, _, facts):
        self.events.append(facts | {"event": name})

    def of(self, name):
        return [each for each in self.events if each["event"] == name]

    def run(self, steps, factors=(1, 1, 1, 1), stalls=(0, 0, 0, 0), link_s=0.001, fixed_s=0):
        for _ in range(steps):
            hands = partition([1] * self.examples, [1] * self.examples, 4, 999, self.speeds)
            work, none = np.array([len(hand[0]) for hand in hands], float), np.zeros(4)
            passes = (0.1 * work + fixed_s) * factors
            phases = Phases(np.array(stalls), passes / 3, passes * 2 / 3, none, none, none, work)
            step = StepTimes(phases.busy_s.max() + 10 * link_s, phases, self.examples, 1)
            self.number += 1
            self.watch.observe(self.number, step)
            if self.watch.wants_probes:
                times = {
                    p: link_s if 2 in p else 0.001 for each in probes.rounds(4, 1) for p in each
                }
                hosts = [{"host": f"n{rank}"} for rank in range(4)]
                self.watch.take(ProbeResults([1 / float(x) for x in factors], hosts, times, 0.1))
            if isinstance(response := self.responder.respond(self.number, step), Rebalance):
                self.speeds = response.speeds
            elif response:
                return response
        return None


def test_a_slow_rank_is_dealt_less_at_the_gain_that_was_expected_and_then_evenly():
    job = Job(examples=28, share_left=0.75)
    job.run(10), job.run(40, factors=(1, 2, 1, 1))
    (slow,), (decision,), (gain,) = map(job.of, ("slow_rank", "rebalanced", "gain_measured"))
    assert (slow["rank"], slow["host"], slow["cause"], slow["first_step"]) == (
        1,
        "n1",
        "compute",
        11,
    )
    assert decision["step"] == slow["step"]  # what was lost until it was named counts
    assert decision["shares"] == pytest.approx([2 / 7, 1 / 7, 2 / 7, 2 / 7], abs=1e-5)
    assert gain["measured_gain"] == gain["expected_gain"] == pytest.approx(1.41 / 0.81, abs=1e-3)
    job.run(10)
    assert job.speeds is None and job.of("rank_recovered")[0]["last_step"] == 50
    assert not job.of("node_left_out")


@pytest.mark.slow
@pytest.mark.parametrize(("share_left", "leaves"), [(None, False), (0.75, False), (1.0, True)])
def test_a_node_is_left_out_only_where_that_beats_dealing_it_less(share_left, leaves):
    job = Job(examples=28, share_left=share_left)
    assert job.run(999, factors=(1, 1, 1, 2)) == (ExcludeNode(3, 0.85) if leaves else None)
    assert all(30 <= each["lost_s"] < 31 for each in job.of("node_left_out"))


def test_even_hands_are_tried_where_fixed_costs_hide_a_recovery():
    job = Job(examples=32)
    job.run(30, factors=(1, 3, 1, 1), fixed_s=0.3), job.run(80, fixed_s=0.3)
    assert job.speeds is None and job.of("rank_recovered")


def test_a_steady_slowdown_is_seldom_dealt_anew():
    job, random = Job(examples=48), np.random.default_rng(0)
    for _ in range(1000):
        job.run(1, factors=random.normal(1, 0.08, 4) * (1, 2, 1, 1))
    assert job.speeds and len(job.of("rebalanced")) < 16


def test_a_stall_of_all_ranks_is_reported_too():
    job = Job(examples=28, share_left=1.0)
    job.run(10), job.run(10, stalls=(2, 2, 2, 2)), job.run(10)
    assert [(e["event"], e.get("cause")) for e in job.events] == [
        ("slow_job", "data"),
        ("job_recovered", None),
    ]


@pytest.mark.parametrize("layout", [Layout(pp=4), Layout(dp=4, ep=4)], ids=str)
def test_no_node_is_blamed_for_the_whole_network_or_for_popular_experts(layout):
    watch, ones = HealthMonitor(layout, 1, lambda *_: None), np.ones(4)
    forward = np.array([1, 1, 1 + (layout.ep > 1), 1])
    for number in range(1, 9):
        watch.observe(number, StepTimes(9, Phases(ones * 0, forward, *[ones] * 5), 8, 8))
        times = {pair: 0.5 for each in probes.rounds(4, 1, layout.pp) for pair in each}
        watch.take(ProbeResults([1] * 4, [{"host": ""}] * 4, times, 0.1))
    assert (watch.slow_links or watch.detector.factors[2] > 1) and watch.culprit() is None


def test_a_stall_in_the_data_is_named_so():
    job = Job(examples=28)
    job.run(9, stalls=(0.3, 0.3, 0.9, 0.3))
    assert [(each["rank"], each["cause"]) for each in job.of("slow_rank")] == [(2, "data")]


def test_a_node_may_return_at_the_rate_from_which_the_job_is_faster_with_it():
    assert Job(examples=4, share_left=0.75).run(999, factors=(1, 1, 1, 5)) == ExcludeNode(3, 0.75)


def test_waiting_that_no_rank_explains_leads_to_the_links_and_their_common_end():
    job = Job(examples=28, share_left=0.75)
    job.run(10)
    assert job.run(99, link_s=0.1) == ExcludeNode(2, 0)
    assert sorted(each["ranks"] for each in job.of("slow_link")) == [(1, 2), (2, 3)]
    job.run(9)
    assert len(job.of("link_recovered")) == 2 and not job.of("slow_rank")


def test_a_slowdown_of_all_ranks_is_reported_and_nobody_is_blamed():
    job = Job(examples=28, share_left=1.0)
    job.run(10), job.run(99, factors=(2, 2, 2, 2)), job.run(10)
    assert [each["event"] for each in job.events] == ["slow_job", "job_recovered"]


def test_each_response_waits_for_its_price_and_a_blip_is_forgotten():
    policy, cheap, dear = Policy(), Option(Rebalance((1,)), 1, 0.4), Option(ExcludeNode(0), 2, 0.5)
    offers = [[cheap, dear]] * 2 + [[]] + [[cheap, dear]] * 3 + [[dear]] * 4
    taken = [(n, x.option) for n, each in enumerate(offers) if (x := policy.decide(1.0, each))]
    assert taken == [(5, cheap), (6, dear)]
    assert not any(policy.decide(1.0, [Option(ExcludeNode(0), 1, 0.02)]) for _ in range(99))


def test_the_steps_before_a_rank_was_named_pay_only_for_a_free_response():
    dear, free = Option(ExcludeNode(1), 30, 5.0), Option(Rebalance((1, 0.5)), 1, 0.4)
    assert Policy().decide(8, [dear], late=9) is None
    assert Policy().decide(2, [free]) is None and Policy().decide(2, [free], late=3)


def test_a_stage_that_is_slow_from_the_first_step_is_found_against_its_probe():
    events, none = [], np.zeros(2)
    watch = HealthMonitor(
        Layout(pp=2), 2, lambda name, _, facts: events.append((name, facts["rank"]))
    )
    phases = Phases(none, np.array([0.1, 0.3]), np.array([0.2, 0.6]), none, none, none, none + 1)
    for number in range(2, 20):
        watch.observe(number, StepTimes(1.0, phases, 8, 8))
        if watch.wants_probes:
            watch.take(ProbeResults([3.0, 1.0], [{"host": "n"}] * 2, {}, 0.01))
    assert events == [("slow_rank", 1)]


def test_a_slow_stage_recovers_under_the_rank_that_it_was_named_by():
    events, none = [], np.zeros(4)
    watch = HealthMonitor(
        Layout(dp=2, pp=2), 4, lambda name, _, facts: events.append((name, facts["rank"]))
    )
    for number in range(1, 60):
        is_slow = 20 <= number < 40
        passes = np.array([1.0, 1.0, 1.0 + is_slow, 1.0 + is_slow])
        watch.observe(
            number, StepTimes(9.0, Phases(none, passes, passes, *[none] * 3, none + 1), 8, 8)
        )
        if watch.wants_probes:
            rates = [1.0, 1.0, 1.0, 1.0 - is_slow / 2]
            watch.take(ProbeResults(rates, [{"host": "n"}] * 4, {}, 0.01))
    assert events == [("slow_rank", 3), ("rank_recovered", 3)]
