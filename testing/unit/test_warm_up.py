"""The OpenFlow back end makes its message templates before the first request needs them."""

from hypothesis import given

from spillway.backends.openflow.backend import warm_up
from spillway.backends.openflow.shunt_entries import shunt_entries
from spillway.backends.openflow.templates import Templates
from spillway.backends.openflow.v1_3 import OpenFlow13
from spillway.model.shunt import Key, Shunt
from support import sites
from support.strategies import MODES, whole_sites


def test_the_first_bypass_finds_its_templates_made(monkeypatch):
    config = sites.config()
    monkeypatch.setattr(Templates, "_templates", {})
    warm_up(config)
    made = set(Templates._templates)
    for match in (sites.flow(), sites.flow(None)):
        shunt = Shunt(Key("zeek", "a"), sites.bypass(match), "campus", "a", 0.0, 60.0, None)
        for entry in shunt_entries(shunt, config.domains["campus"], tcp_flags=True):
            OpenFlow13().add(1, entry, 60)
    assert set(Templates._templates) == made


@given(whole_sites(modes=MODES))
def test_any_site_can_be_warmed_up(site):
    Templates._templates.clear()
    warm_up(site.config)
    alone = any(domain.cluster is None for domain in site.config.domains.values())
    assert bool(Templates._templates) == alone
