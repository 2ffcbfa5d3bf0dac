"""The baseline of `spillway bench rate`: a plain os-ken application, with no API, limits or store.

It reads lines of `add FIRST COUNT` and `delete FIRST COUNT`, and answers each with the seconds
until the last barrier came back. Like the API's client, it keeps many shunts in flight.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from os_ken import cfg
from os_ken.base.app_manager import AppManager, OSKenApp
from os_ken.controller import ofp_event
from os_ken.controller.handler import MAIN_DISPATCHER, set_ev_cls
from os_ken.ofproto import ofproto_v1_3 as ofp
from os_ken.ofproto import ofproto_v1_3_parser as parser

OPENFLOW_PORT = 6654
IN_FLIGHT = 256
LIFETIME = 3600
LOCAL_HOST, REMOTE_PORT = "192.0.2.10", 50000

_LAN, _WAN, _SENSOR = 1, 3, 6
_DATA, _NO_SYN = (0x10, 0x17), (0, 0x02)


def flow_of(number: int) -> tuple[int, str]:
    """Return the local port and the remote host of the shunt with this number."""
    return 1024 + number // 250, f"198.51.100.{1 + number % 250}"


def _entries(number: int) -> Iterator[tuple[int, Any, list[int]]]:
    port, remote = flow_of(number)
    ends = (LOCAL_HOST, port), (remote, REMOTE_PORT)
    for (src, dst), in_port, out in ((ends, _LAN, _WAN), (ends[::-1], _WAN, _LAN)):
        for priority, flags, outputs in ((4007, _DATA, [out]), (4006, _NO_SYN, [out, _SENSOR])):
            match = parser.OFPMatch(
                in_port=in_port,
                eth_type=0x0800,
                ip_proto=6,
                ipv4_src=src[0],
                ipv4_dst=dst[0],
                tcp_src=src[1],
                tcp_dst=dst[1],
                tcp_flags=flags,
            )
            yield priority, match, outputs


class BaselineApp(OSKenApp):  # type: ignore[misc]
    OFP_VERSIONS = (ofp.OFP_VERSION,)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._permits = threading.Semaphore(IN_FLIGHT)

    @set_ev_cls(ofp_event.EventOFPStateChange, MAIN_DISPATCHER)  # type: ignore[untyped-decorator]
    def connected(self, event: Any) -> None:
        threading.Thread(target=self._serve_commands, args=[event.datapath]).start()

    @set_ev_cls(ofp_event.EventOFPBarrierReply, MAIN_DISPATCHER)  # type: ignore[untyped-decorator]
    def confirmed(self, _event: Any) -> None:
        self._permits.release()

    def _serve_commands(self, switch: Any) -> None:
        print("ready", flush=True)
        for line in sys.stdin:
            verb, first, count = line.split()
            command = ofp.OFPFC_ADD if verb == "add" else ofp.OFPFC_DELETE_STRICT
            began = time.perf_counter()
            for number in range(int(first), int(first) + int(count)):
                self._permits.acquire()
                self._send(switch, command, number)
            for _ in range(IN_FLIGHT):
                self._permits.acquire()
            print(time.perf_counter() - began, flush=True)
            self._permits.release(IN_FLIGHT)
        # os-ken's threads would keep the process alive.
        os._exit(0)

    def _send(self, switch: Any, command: int, number: int) -> None:
        for priority, match, outputs in _entries(number):
            actions = [parser.OFPActionOutput(port) for port in outputs]
            switch.send_msg(
                parser.OFPFlowMod(
                    switch,
                    command=command,
                    hard_timeout=LIFETIME,
                    priority=priority,
                    out_port=ofp.OFPP_ANY,
                    out_group=ofp.OFPG_ANY,
                    match=match,
                    instructions=[parser.OFPInstructionActions(ofp.OFPIT_APPLY_ACTIONS, actions)],
                )
            )
        switch.send_barrier()


if __name__ == "__main__":
    cfg.CONF(["--ofp-listen-host", "127.0.0.1", "--ofp-tcp-listen-port", str(OPENFLOW_PORT)])
    AppManager.run_apps([__spec__.name])
