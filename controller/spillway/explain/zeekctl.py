"""Find the Zeek on this host, and the logs and scripts that zeekctl manages for it."""

import configparser
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_USUAL_FOLDERS = ("/opt/zeek/bin", "/usr/local/zeek/bin")


class ZeekError(Exception):
    """Zeek is missing, or could not answer. The message is for the user."""


@dataclass(frozen=True)
class Installation:
    zeek: Path
    zeekpath: str
    log_dir: Path
    # This has the folders `site` and `auto`, as the last `zeekctl deploy` wrote them.
    deployed: Path
    site_scripts: tuple[str, ...]
    # This has zeekctl.cfg and node.cfg.
    config_dir: Path
    # These are the settings `spillway.NAME` of zeekctl.cfg, by NAME.
    options: Mapping[str, str]

    @property
    def spool(self) -> Path:
        return self.deployed.parent

    @property
    def own_config(self) -> Path | None:
        """The config of the controller that zeekctl itself runs, on a sensor-only site."""
        is_on = self.options.get("sensor_only", "").lower() in ("1", "true")
        return self.spool / "spillway/spillway.toml" if is_on else None

    def sensor_nodes(self) -> list[str]:
        """Return the names under which the nodes that read packets report, by default."""
        nodes = configparser.ConfigParser(strict=False, interpolation=None)
        try:
            nodes.read_string((self.config_dir / "node.cfg").read_text(), "node.cfg")
        except (OSError, ValueError, configparser.Error) as error:
            raise ZeekError(f"cannot read Zeek's nodes: {error}") from None
        kinds = {name: nodes[name].get("type", "").lower() for name in nodes.sections()}
        if "standalone" in kinds.values():
            return ["zeek"]
        return [name for name, kind in kinds.items() if kind == "worker"]


def find_installation() -> Installation:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), *_USUAL_FOLDERS])
    if (tool := shutil.which("zeek-config", path=path)) is None:
        raise ZeekError(f"Zeek is not on PATH or in {' or '.join(_USUAL_FOLDERS)}")
    asked = [tool, "--prefix", "--config_dir", "--zeekpath"]
    # `zeekctl config` would print the same, but only for a user who may write zeekctl's state.
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    try:
        prefix, config_dir, zeekpath = subprocess.check_output(asked, text=True).splitlines()
        config = Path(config_dir, "zeekctl.cfg")
        lines = config.read_text().splitlines() if config.exists() else []
        settings.read_file(["[zeekctl]", *map(str.strip, lines)], str(config))
    except (OSError, ValueError, subprocess.CalledProcessError, configparser.Error) as error:
        raise ZeekError(f"cannot read Zeek's settings: {error}") from None
    get = settings["zeekctl"].get
    return Installation(
        zeek=Path(tool).with_name("zeek"),
        zeekpath=zeekpath,
        log_dir=Path(get("LogDir", f"{prefix}/logs")),
        deployed=Path(get("SpoolDir", f"{prefix}/spool"), "installed-scripts-do-not-touch"),
        site_scripts=tuple(get("SitePolicyScripts", "local.zeek").split()),
        config_dir=Path(config_dir),
        options={
            key.removeprefix("spillway."): value
            for key, value in settings["zeekctl"].items()
            if key.startswith("spillway.") and value
        },
    )
