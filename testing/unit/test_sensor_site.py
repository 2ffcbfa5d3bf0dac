"""The config of a sensor-only site, and the filter's shipped object."""

import re

import pytest
from pydantic import ValidationError

from spillway.api import sensor
from spillway.api.settings import ConfigError
from spillway.config.load import load
from spillway.config.networks import read_networks
from spillway.sensor_site.config import write_config
from spillway.sensor_site.hosts import HostError, interface_of
from spillway_sensor.attachment import OBJECT
from support import sites
from support.sites import SENSOR_ONLY, with_keys

SOURCE = OBJECT.with_suffix(".c").read_text()


def test_the_filters_object_is_built_from_its_source():
    assert SOURCE.encode() in OBJECT.read_bytes(), "run `make filter`"
    for name in ("MAX_ENTRIES", "ANY_VLAN"):
        assert int(re.search(rf"#define {name} (\w+)", SOURCE)[1], 0) == getattr(sensor, name)


FAULTS = {
    "has no sensor": SENSOR_ONLY.replace('"sensor"', '"reader"'),
    "needs local_prefixes": re.sub("local_prefixes.*", "", SENSOR_ONLY),
    'set mode = "sensor-only"': SENSOR_ONLY.replace('mode = "sensor-only"', ""),
    "has no switch or firewall": with_keys(SENSOR_ONLY, "domains.campus", 'switch = "border"'),
    "it takes local_prefixes": sites.with_standing(SENSOR_ONLY),
    "name the one sensor-only domain": sites.TOML.replace('"reader"', '"sensor"'),
    r"add \[switches.border\]": sites.TOML.replace('[switches.border]\ndpid = "01"', ""),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_wrong_config_says_what_would_be_right(message):
    with pytest.raises(ValidationError, match=message):
        sites.config(FAULTS[message])


def test_networks_are_read_as_zeekctl_allows_them(tmp_path):
    lines = "# Ours", "", "192.0.2.0/25 a", " 192.0.2.130/25\tb c", "192.0.2.8", "[2001:DB8::]/32"
    (path := tmp_path / "networks.cfg").write_text("\ufeff" + "\r\n".join([*lines, "fe80::/10"]))
    assert list(map(str, read_networks(path))) == ["192.0.2.0/24", "2001:db8::/32"]
    for text, message in (("# None\n", "lists no network"), ("\ncampus", "line 2: campus is no")):
        path.write_text(text)
        with pytest.raises(ConfigError, match=message):
            read_networks(path)


def test_tokens_are_private_and_outlast_a_new_config(tmp_path):
    before = load(write_config(tmp_path, ["192.0.2.0/24"], ["sensor-a"], 8653))
    after = load(write_config(tmp_path, ["192.0.2.0/24"], ["sensor-a", "sensor-b"], 8653))
    assert before.client_by_digest.items() < after.client_by_digest.items()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.token")} == {0o600}


def test_only_a_packet_source_behind_the_kernel_has_an_interface():
    assert {interface_of(each) for each in ("eth1", "af_packet::eth1", "pf_ring::eth1")} == {"eth1"}
    for spec in ("dpdk::eth1", "netmap::eth1", "pf_ring::zc:eth1", "zc:eth1@0"):
        with pytest.raises(HostError, match="past the kernel"):
            interface_of(spec)
