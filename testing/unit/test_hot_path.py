"""Work that is kept off a request's way."""

import sqlite3
from contextlib import closing

from hypothesis import given

from spillway.core.shunts import Key, Shunt, shunt_entries
from spillway.core.table import Meter
from spillway.openflow.templates import Templates
from spillway.openflow.v1_3 import OpenFlow13
from spillway.store.database import Record, Store
from spillway.store.wal import ROWS_BETWEEN_FOLDS
from spillway.warm_up import warm_up
from spillway_lab.processes import wait_for
from support import sites
from support.strategies import MODES, whole_sites


def test_the_log_is_folded_into_the_store_in_the_background(tmp_path):
    def rows_without_the_log():
        with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as db:
            try:
                return db.execute("SELECT count(*) FROM shunts").fetchone()[0]
            except sqlite3.DatabaseError:
                # It was read in mid-fold.
                return None

    path = tmp_path / "spillway.db"
    records = [Record(Key("zeek", str(n)), None, Meter(), 1.0) for n in range(ROWS_BETWEEN_FOLDS)]
    with closing(Store(path)) as store:
        for record in records[:-1]:
            store.save([(record, None)])
        assert rows_without_the_log() == 0
        store.save([(records[-1], None)])
        wait_for("the fold", lambda: rows_without_the_log() == len(records))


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
