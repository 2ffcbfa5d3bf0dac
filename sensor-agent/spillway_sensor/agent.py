"""Carry out the controller's orders on the filter's table, and report its counts."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from time import monotonic
from typing import NoReturn

from spillway.api import sensor
from spillway.api.client import Client, SensorStream, Unreachable
from spillway.api.daemons import Outage
from spillway.api.messages import Refusal
from spillway.api.sensor import Counts
from spillway.util.race import race
from spillway_sensor.attachment import Attachment
from spillway_sensor.table import Table

log = logging.getLogger(__name__)

RETRY_INTERVAL = 0.25
VERIFY_INTERVAL = 5.0


class Session:
    """Answers the orders of one stream, in turn. It reports only the counts that have changed."""

    def __init__(self, table: Table, stream: SensorStream) -> None:
        self._table, self._stream = table, stream
        self._reported: dict[bytes, Counts] = {}

    async def run(self) -> NoReturn:
        while True:
            order = await self._stream.receive()
            if isinstance(order, sensor.Change):
                await self._stream.send(self._change(order.deadlines))
                continue
            for report in self._read():
                await self._stream.send(report)

    def _change(self, deadlines: Mapping[str, float | None]) -> sensor.Report:
        counts, gone, refused = {}, [], {}
        for name, deadline in deadlines.items():
            entry = bytes.fromhex(name)
            self._reported.pop(entry, None)
            if deadline is None:
                if last := self._table.delete(entry):
                    counts[name] = last
                gone.append(name)
                continue
            try:
                counts[name] = self._reported[entry] = self._table.put(entry, deadline)
            except OSError as error:
                refused[name] = error.errno or 0
                gone.append(name)
        return sensor.Report(counts=counts, gone=gone, refused=refused)

    def _read(self) -> Iterator[sensor.Report]:
        clock, (passed, dropped) = monotonic(), self._table.totals()
        before, self._reported = self._reported, (now := self._table.read())
        changed = [entry for entry, counts in now.items() if before.get(entry) != counts]
        changed += before.keys() - now.keys()
        for start in range(0, len(changed), sensor.PAGE):
            page = changed[start : start + sensor.PAGE]
            counts = {entry.hex(): now[entry] for entry in page if entry in now}
            gone = [entry.hex() for entry in page if entry not in now]
            yield sensor.Report(counts=counts, gone=gone, more=True)
        yield sensor.Report(totals=sensor.Totals(clock=clock, passed=passed, dropped=dropped))


class Agent:
    def __init__(self, attachment: Attachment, client: Client, *, once: bool = False) -> None:
        """With `once`, `run` raises at the first fault of the connection, and does not retry."""
        self._attachment, self._client, self._once = attachment, client, once
        self._table = Table(attachment.program.maps)
        self._outage = Outage()

    async def run(self) -> NoReturn:
        await race(self._stay_connected(), self._keep_verifying())

    async def _stay_connected(self) -> NoReturn:
        while True:
            try:
                await self._serve()
            except (Unreachable, Refusal) as fault:
                if isinstance(fault, Refusal):
                    # A controller that turns this agent away cannot revoke its entries either.
                    self._table.clear()
                if self._once:
                    raise
                self._outage.report(fault)
            await asyncio.sleep(RETRY_INTERVAL)

    async def _serve(self) -> NoReturn:
        modes = {name: mode.name.lower() for name, mode in self._attachment.modes.items()}
        async with self._client.sensor_stream() as stream:
            await stream.send(sensor.Hello.model_validate({"interfaces": modes}))
            self._outage.end()
            places = ", ".join(f"{name} ({mode})" for name, mode in modes.items())
            log.info("connected to the controller, and filtering %s", places)
            await Session(self._table, stream).run()

    async def _keep_verifying(self) -> NoReturn:
        while True:
            await asyncio.sleep(VERIFY_INTERVAL)
            await asyncio.to_thread(self._attachment.verify)
