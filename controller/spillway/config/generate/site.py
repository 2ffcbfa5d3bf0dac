"""Write all of a new site's files into one folder, and say what to do with them."""

import os
import pwd
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w

from spillway.api.tokens import new_token
from spillway.config.generate import services
from spillway.config.generate.border import Border, config_text
from spillway.config.generate.certificates import fingerprint, make_certificates
from spillway.config.generate.new_files import PRIVATE, PUBLIC, NewFiles

_USER = "spillway"


@dataclass(frozen=True)
class Step:
    """Something that is left for the user to do, with its commands."""

    what: str
    commands: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Written:
    config: Path
    tokens: dict[str, Path]
    # Every file, the config and the tokens included.
    files: list[Path]
    steps: list[Step]
    warnings: list[str]


def write_site(new: NewFiles, folder: Path, border: Border, store: Path | None) -> Written:
    """Write a config with its tokens. A border that is no example also gets its services' files."""
    clients = "admin", "zeek", "prometheus", *["firewall"] * border.agent
    tokens, home = {name: new_token() for name in clients}, folder.absolute()
    store = store.absolute() if store else _default_store(home, border)
    texts = make_certificates(border.address) if border.needs_tls else {}
    switch = fingerprint(texts["border.pem"]) if texts else ""
    texts = {"spillway.toml": config_text(border, store, tokens, switch), **texts}
    texts |= {f"{name}.token": token + "\n" for name, token in tokens.items()}
    if not border.is_example:
        texts |= _service_files(home, border, home / store)
    new.folder(folder)
    for name, text in texts.items():
        new.file(folder / name, text, PRIVATE if name.endswith((".token", ".key")) else PUBLIC)
    if border.is_example:
        steps, warnings = _steps_for_example(folder), []
    else:
        steps = _steps(home, border, _hand_over(new, home, border, home / store))
        used = services.commands_folder(), home, (home / store).parent
        warnings = [
            f"the units hide {path} from their services; to use the units, choose another folder"
            for path in filter(services.is_hidden_from_services, used)
        ]
    paths = {name: folder / f"{name}.token" for name in tokens}
    return Written(folder / "spillway.toml", paths, [folder / n for n in texts], steps, warnings)


def _default_store(folder: Path, border: Border) -> Path:
    if border.is_example:
        return Path("spillway.db")
    # The service may write the store's folder, so that must not be the config's.
    return services.USUAL_STORE if folder.is_relative_to("/etc") else Path("store/spillway.db")


def _service_files(folder: Path, border: Border, store: Path) -> dict[str, str]:
    settings = {"url": border.url, "token_file": folder / "zeek.token"}
    agent: dict[str, object] = {"url": border.url, "token_file": "firewall.token"}
    if border.needs_tls:
        settings["ca_file"], agent["ca_file"] = folder / "ca.pem", "ca.pem"
    if border.routed:
        agent["routed"] = True
    # The first, empty line ends a last line of Zeek's own file that has no newline.
    lines = "".join(f"\nspillway.{key} = {value}" for key, value in settings.items())
    texts = {
        "spillway.service": services.controller_unit(folder, store),
        "spillway.sysusers": services.users_text(),
        "zeekctl.cfg": lines + "\n",
    }
    if border.agent:
        texts["firewall.toml"] = tomli_w.dumps(agent)
        texts |= services.firewall_files(folder, routed=border.routed)
    return texts


def _hand_over(new: NewFiles, folder: Path, border: Border, store: Path) -> list[str]:
    """Give the service's user its key and a new store folder. Return the commands that are left."""
    is_new, key = new.folder(store.parent, 0o750), folder / "controller.key"
    try:
        user = pwd.getpwnam(_USER)
    except KeyError:
        user = None
    left = [] if user else [_command("systemd-sysusers", folder / "spillway.sysusers")]
    if user and is_new and os.geteuid() == 0:
        os.chown(store.parent, user.pw_uid, user.pw_gid)
    elif is_new:
        left.append(_command("chown", f"{_USER}:", store.parent))
    elif not user or store.parent.stat().st_uid != user.pw_uid:
        # The folder may have other uses, so its owner is not changed.
        left.append(f"# Let the user {_USER} write to {store.parent}.")
    if border.needs_tls and user and os.geteuid() == 0:
        os.chown(key, -1, user.pw_gid)
        key.chmod(0o640)
    elif border.needs_tls:
        left.append(f"{_command('chgrp', _USER, key)} && {_command('chmod', '640', key)}")
    return left


def _steps(folder: Path, border: Border, before_start: list[str]) -> list[Step]:
    start = _command("systemctl", "enable", "--now", folder / "spillway.service")
    steps = [Step("Start the controller", [*before_start, start])]
    target, tls = f"{'ssl' if border.needs_tls else 'tcp'}:{border.openflow}", []
    if border.needs_tls:
        names = "border.key", "border.pem", "ca.pem"
        tls = [_command("ovs-vsctl", "set-ssl", *(f"/etc/openvswitch/{name}" for name in names))]
        copies = [
            _command("cd", folder),
            f"scp -p {' '.join(names)} SWITCH:/etc/openvswitch",
            *[f"scp -p ca.pem *firewall* {_at('FIREWALL', folder)}"] * border.agent,
            f"scp -p ca.pem zeek* {_at('ZEEK', folder)}",
        ]
        steps.append(Step("Give each host its files, and then move ca.key off this one", copies))
    connect = (
        "ovs-vsctl set bridge border fail_mode=secure protocols=OpenFlow13"
        f" -- set-controller border {shlex.quote(target)}"
        " -- set controller border connection_mode=out-of-band max_backoff=1000"
    )
    what = "On the switch, if its bridge is named border. This empties its table"
    steps.append(Step(what, [*tls, connect]))
    if border.agent:
        steps.append(Step("On the firewall", [_command("sh", folder / "firewall-set-up.sh")]))
    append = (
        _command("cat", folder / "zeekctl.cfg") + ' >>"$(zeek-config --config_dir)/zeekctl.cfg"'
    )
    what = "On Zeek's manager, once it has the package and a policy"
    doctor = ["-c", folder / "spillway.toml"] if folder != services.USUAL_FOLDER else []
    return [
        *steps,
        Step(what, [append, "zeekctl deploy"]),
        Step("Check every link", [_command("spillway", "doctor", *doctor)]),
    ]


def _steps_for_example(folder: Path) -> list[Step]:
    config = folder / "spillway.toml"
    commands = [
        _command("spillway", "check", config),
        _command("spillway", "controller", "-c", config),
        f"export SPILLWAY_TOKEN_FILE={shlex.quote(str(folder.absolute() / 'admin.token'))}",
        "spillway status",
    ]
    return [Step("Put your own ports and prefixes into the config, and then", commands)]


def _at(host: str, folder: Path) -> str:
    return shlex.quote(f"{host}:{folder}")


def _command(*words: object) -> str:
    return shlex.join(map(str, words))
