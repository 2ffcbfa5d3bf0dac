"""A standing bypass around the lab's stateful firewall, with real connections."""

import pytest

from spillway_lab.lab import FOLDER
from spillway_lab.network import DTN, REMOTE
from support.hosts import connect, make_socket, send_checked
from support.sites import with_standing

pytestmark = pytest.mark.lab


def test_the_firewall_admits_each_connection_and_carries_none_of_its_data(lab):
    path = FOLDER / "spillway.toml"
    lab.controller.stop()
    path.write_text(with_standing(path.read_text(), host=DTN.ipv4, ports=[7001], side="either"))
    lab.controller.start()
    lab.wait_for_switch()

    before = lab.network.firewall_bytes()
    client, server = connect(DTN, DTN.ipv4, REMOTE, REMOTE.ipv4, 7001)
    with client, server:
        send_checked(client, server, 2_000_000)
        send_checked(server, client, 2_000_000)
    assert 0 < lab.network.firewall_bytes() - before < 20_000

    with make_socket(DTN, DTN.ipv4, 7001) as listener, make_socket(REMOTE, REMOTE.ipv4) as peer:
        listener.listen()
        peer.settimeout(1.5)
        with pytest.raises(TimeoutError):
            peer.connect((DTN.ipv4, 7001))
