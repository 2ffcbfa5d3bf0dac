"""Which sensor groups are in service. Sensors s0, s1 and s2 are on ports 10, 11 and 12."""

import pytest

from spillway.api.messages import Load, Refusal
from spillway.sensors.health import MAX_PROCESSES, MOST_DAMPING, Health, State
from spillway_lab.bench.campus import make_domain

ALL = {"g00", "g01", "g02"}
CALM = Load(load=0.1)


@pytest.fixture
def health():
    made = Health(make_domain(capacities=(10e9,) * 3, silence=30, hold_down=10), ALL, 0.0)
    ports(made, 0)
    return made


def ports(health, now, down=()):
    return health.update_ports(lambda port: port not in down, now)


def listen(health, start, end, *sensors):
    """Have the sensors report every 10 s. Return each set of groups that was in service."""
    seen = []
    for now in range(start, end):
        for index, sensor in enumerate(sensors):
            if now % 10 == 3 * index:
                health.report(sensor, sensor, CALM, now)
        if [serving := health.serving(now)] != seen[-1:]:
            seen.append(serving)
    return seen


def test_a_group_leaves_with_its_port_and_returns_after_the_hold_down(health):
    assert ports(health, 1, down=[11]) == {"g01"}
    assert health.serving(1) == ALL - {"g01"}
    assert ports(health, 2, down=[11]) == set()
    ports(health, 5)
    assert (health.serving(14), health.state("g01", 14)) == (ALL - {"g01"}, State.WAITING)
    assert health.serving(15) == ALL


def test_a_flap_between_two_checks_is_noticed(health):
    ports(health, 1, down=[11])
    ports(health, 1.001)
    assert health.serving(1.002) == ALL - {"g01"}


def test_each_flap_doubles_the_wait_up_to_a_limit_and_a_long_calm_resets_it(health):
    now, waits = 0, []
    for calm in [1] * 9 + [10 * MOST_DAMPING + 1]:
        ports(health, now := now + calm, down=[11])
        ports(health, now)
        waits.append(next(wait for wait in range(1000) if health.serving(now + wait) == ALL))
        now += waits[-1]
    assert waits == [10, 20, 40, 80, 160, 320, 640, 640, 640, 10]


def test_an_operator_cuts_the_wait_short_but_cannot_raise_a_port(health):
    ports(health, 1, down=[11])
    health.restore("g01")
    assert health.serving(1) == ALL - {"g01"}
    ports(health, 2)
    health.restore("g01")
    assert health.serving(2) == ALL


def test_when_every_port_is_down_nothing_moves_until_one_is_up(health):
    ports(health, 1, down=[10, 11])
    assert health.serving(1) == {"g02"}
    ports(health, 2, down=[10, 11, 12])
    assert health.serving(2) == {"g02"}
    ports(health, 3, down=[11, 12])
    assert health.serving(3) == {"g00"}


def test_a_drained_group_is_not_used_even_if_it_is_the_last(health):
    health.drained |= ALL
    assert health.serving(1) == set()


def test_a_sensor_that_falls_silent_while_others_report_leaves_and_returns(health):
    assert listen(health, 0, 60, "s0", "s1", "s2") == [ALL]
    assert listen(health, 60, 120, "s0", "s1") == [ALL, ALL - {"g02"}]
    assert health.state("g02", 120) is State.SILENT
    assert listen(health, 120, 150, "s0", "s1", "s2") == [ALL - {"g02"}, ALL]


@pytest.mark.parametrize("sensors", [("s0", "s1", "s2"), ("s0", "s1")])
@pytest.mark.parametrize("outage", [25, 47, 600])
def test_when_all_that_report_fall_silent_together_nothing_moves(health, sensors, outage):
    listen(health, 0, 62, *sensors)
    assert listen(health, 62, 62 + outage) == [ALL]
    assert listen(health, 62 + outage, 800, *sensors) == [ALL]


def test_the_only_sensor_that_reports_is_missed_and_the_others_are_not(health):
    listen(health, 0, 20, "s0")
    assert listen(health, 20, 200) == [ALL, ALL - {"g00"}]


def test_after_a_restart_sensors_are_still_expected_and_the_silent_stay_out():
    health = Health(make_domain(capacities=(10e9,) * 3), {"g00", "g01"}, 0.0)
    health.expect(["s0", "s1", "s2", "gone"], 0.0)
    assert listen(health, 0, 60, "s0") == [{"g00", "g01"}, {"g00"}]


def test_a_load_is_used_once_and_is_that_of_the_busiest_process(health):
    health.report("s0", "s0-1", Load(load=0.2), 1)
    health.report("s0", "s0-2", Load(load=0.8), 1)
    health.report("s1", "s1", Load(load=0.2, dropped=0.5), 1)
    assert health.take_loads(0, 2) == {"g00": 0.8, "g01": 2.0}
    assert health.take_loads(0, 3) == {}
    assert (health.load_of("s0", 3).load, health.load_of("s0", 32)) == (0.8, None)


def test_after_a_move_a_load_counts_when_every_process_has_measured_the_new_traffic(health):
    for now in (1, 11, 21):
        assert health.take_loads(5, now) == {}
        health.report("s0", "s0-1", CALM, now)
        assert health.take_loads(5, now + 0.5) == {}
        health.report("s0", "s0-2", Load(load=0.95), now + 1)
    assert health.take_loads(5, 23) == {"g00": 0.95}


def test_a_sensor_has_only_so_many_processes_at_a_time(health):
    for number in range(MAX_PROCESSES):
        health.report("s0", f"s0-{number}", CALM, 1)
    with pytest.raises(Refusal, match="s0 already has 256 processes"):
        health.report("s0", "s0-999", CALM, 2)
    health.report("s0", "s0-999", Load(load=0.5), 40)
    assert health.load_of("s0", 40).load == 0.5
