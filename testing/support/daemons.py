"""Reloads, stops and freezes the lab's daemons."""

import signal
import tomllib
from contextlib import contextmanager

import tomli_w

from spillway_lab.lab import FOLDER
from spillway_lab.processes import wait_for


def reload(lab, change):
    """Change the config of the lab's controller, and have it reload by its signal."""
    path, done = FOLDER / "spillway.toml", lab.controller.output().count("is reloaded")
    change(config := tomllib.loads(path.read_text()))
    path.write_text(tomli_w.dumps(config))
    lab.controller.process.send_signal(signal.SIGHUP)
    lab.controller.wait_until("it", lambda: lab.controller.output().count("is reloaded") > done)


def restart(daemon):
    daemon.start()
    daemon.wait_until("it to join", lambda: "in step" in daemon.output())


@contextmanager
def agent_stopped(lab, stopped=True):
    if not stopped:
        yield
        return
    lab.agent.stop()
    try:
        wait_for(
            "its loss", lambda: not all(lab.api(lambda a: a.status()).domains[0].agents.values())
        )
        yield
    finally:
        restart(lab.agent)


@contextmanager
def frozen(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@contextmanager
def controller_stopped(lab):
    lab.controller.stop()
    try:
        yield
    finally:
        joined = lab.agent.output().count("in step")
        lab.controller.start()
        lab.wait_for_switch()
        wait_for("the agent", lambda: lab.agent.output().count("in step") > joined)
