"""Run every trial on a switch, for `spillway check --probe`."""

from spillway.api.inspection import Probe
from spillway.api.messages import Code, Refusal
from spillway.backends.openflow.connection import Connection, Disconnected
from spillway.backends.openflow.switch import Switch
from spillway.backends.openflow.trials import Trials
from spillway.backends.openflow.wire import ProtocolError

_under_way: set[Connection] = set()


async def probe(switch: Switch) -> Probe:
    switch.check_ready()
    connection = switch.connection
    assert connection is not None
    if connection in _under_way:
        raise Refusal(Code.CONFLICT, f"switch {switch.name} is being probed; try again")
    _under_way.add(connection)
    try:
        findings = await Trials(switch.table, connection).everything(switch.counts_bytes)
    except (Disconnected, ProtocolError) as error:
        raise Refusal(Code.UNAVAILABLE, f"lost switch {switch.name}: {error}") from None
    finally:
        _under_way.remove(connection)
    ports = sorted(port for port in connection.ports.values() if port)
    return Probe(
        switch=switch.name,
        openflow=connection.dialect.name,
        findings=findings,
        ports_up=[port.number for port in ports if port.up],
        ports_down=[port.number for port in ports if not port.up],
    )
