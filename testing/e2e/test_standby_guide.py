"""The standby guide's own commands and files, on three addresses of this sandbox, with TLS."""

import json
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import tomli_w

from spillway_lab.cables import ip
from spillway_lab.processes import Daemon, run, wait_for
from support.sites import REPOSITORY

pytestmark = [pytest.mark.lab, pytest.mark.needs("etcd")]

GUIDE = (REPOSITORY / "docs/how-to/run-a-standby.md").read_text()
HOSTS = dict(re.findall(r"(?m)^\| `(\w)` \| ([\d.]+) ", GUIDE))
BORDER = "--dpid 01 --lan 1=192.0.2.0/24 --wan 3 --firewall 4,5 --sensor zeek=6"


def block_of(step, language="sh"):
    section = GUIDE.partition(f"\n## {step}. ")[2].partition("\n## ")[0]
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", section)[1]


def shell(script, folder):
    return run("sh", "-ec", f"cd {folder}\n{script}")


def test_the_guide_leads_from_one_controller_to_a_handover(ovs):
    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory(dir="/run")))
        a, b, made = root / "a", root / "b", root / "made"
        for address in HOSTS.values():
            ip(None, f"address add {address}/32 dev lo")
            stack.callback(ip, None, f"address delete {address}/32 dev lo")

        def start(folder):
            command = sys.executable, "-m", "spillway", "controller", "-c", "spillway.toml"
            stack.callback((daemon := Daemon(folder / "log", command)).stop)
            return daemon

        def spillway(words, login=f"export SPILLWAY_URL=https://{HOSTS['a']}:8653\n"):
            files = f"SPILLWAY_CA_FILE={a}/ca.pem SPILLWAY_TOKEN_FILE={a}/admin.token"
            script = f"{login}{files} spillway {words}"
            return subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout

        def is_ready():
            return '"state": "ready"' in spillway("status --json")

        shell(
            f"spillway init {a} --address {HOSTS['a']} {BORDER} --transfer-nodes 192.0.2.8/29", root
        )
        config = tomllib.loads((a / "spillway.toml").read_text())
        config["store"] = {"path": "spillway.db"}
        del config["domains"]["campus"]["observe_only"]
        (a / "spillway.toml").write_text(tomli_w.dumps(config))
        first = start(a)
        ovs.add_bridge("border", 1, {}, "127.0.0.1:1")
        stack.callback(run, "ovs-vsctl", "del-br", "border")
        run("ovs-vsctl", "set-ssl", a / "border.key", a / "border.pem", a / "ca.pem")
        run("ovs-vsctl", "set-controller", "border", f"ssl:{HOSTS['a']}:6653")
        first.wait_until("the switch", is_ready)
        assert "Installed" in spillway("shunts add block 198.51.100.66 --permanent")

        shutil.copytree(a, made, ignore=lambda _, names: set(names) - {"ca.pem", "ca.key"})
        shell(block_of(1), made)
        for name, address in HOSTS.items():
            lines = block_of(2, "ini").replace("/etc/etcd", str(made)).splitlines()
            lines[:5] = (
                x.replace(HOSTS["a"], address).replace("=a", f"={name}") for x in lines[:5]
            )
            settings = dict(line.split("=", 1) for line in lines) | {
                "ETCD_DATA_DIR": f"etcd-{name}"
            }
            stack.callback(Daemon(root / f"etcd-{name}.log", ["etcd"], env=settings).stop)
        for name in ("etcd-ca.pem", "etcd-client.pem", "etcd-client.key"):
            shutil.copy(made / name, a)
        check = block_of(2).replace("/etc/spillway", str(a))
        wait_for("etcd", lambda: not subprocess.run(["sh", "-c", check]).returncode)

        first.stop(signal.SIGTERM)
        with (a / "spillway.toml").open("a") as file:
            file.write(block_of(3, "toml"))
        start(a).wait_until("the leader", lambda: " leader " in spillway("status"))

        shutil.copytree(a, b, ignore=shutil.ignore_patterns("spillway.db*", "log"))
        for name in ("controller.pem", "controller.key"):
            shutil.copy(made / name, b)
        config = tomllib.loads((b / "spillway.toml").read_text())
        for section, key, value in re.findall(r'(?m)^\| `(\w+)\.(\w+)` \| `"(.*)"` \|', GUIDE):
            config[section][key] = value
        (b / "spillway.toml").write_text(tomli_w.dumps(config))
        second = start(b)
        second.wait_until("it to listen", lambda: second.has_said("standing by"))

        ovs.ofctl("add-flow", "border", "cookie=0xf111,priority=1,udp,actions=drop")
        shell(block_of(5), root)
        assert "0xf111" in ovs.ofctl("dump-flows", "border")
        both = block_of(6)

        def are_sound():
            controllers = json.loads(spillway("status --json", both))["election"]["controllers"]
            return [each["problem"] for each in controllers] == [None, None]

        wait_for("the standby", are_sound)
        assert spillway("handover", both) in GUIDE.partition("$ spillway handover\n")[2].splitlines(
            True
        )
        assert "198.51.100.66" in spillway("shunts list", both)
