"""The `spillway` command.

To add a command, write it in the module of this package that has its subject, and list it in `main`
below. `common.with_client` gives it a client of the API. Other packages add commands through the
`spillway.commands` entry points.
"""

from importlib.metadata import entry_points

import click

from spillway.cli.config import check, controller
from spillway.cli.doctor import doctor
from spillway.cli.estimate import estimate
from spillway.cli.history import audit
from spillway.cli.hold import hold
from spillway.cli.init import import_site, init, token
from spillway.cli.report import report
from spillway.cli.shunts import shunts, trace
from spillway.cli.standby import handover
from spillway.cli.status import adopt, firewalls, sensors, status
from spillway.cli.why import why

# Commands that people try, and what to do instead.
_ELSEWHERE = {
    "reload": "run `systemctl reload spillway`, or send the controller SIGHUP",
    "history": "run `spillway shunts history`",
    "revoke": "run `spillway shunts remove`",
    "release": "run `spillway hold release`",
}


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in _ELSEWHERE and not ctx.resilient_parsing:
            ctx.fail(f"there is no command {args[0]}; {_ELSEWHERE[args[0]]}")
        return super().resolve_command(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group="spillway.commands").names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            for entry in entry_points(group="spillway.commands", name=cmd_name):
                self.add_command(entry.load(), cmd_name)
        return self.commands.get(cmd_name)


@click.group(
    cls=_Commands,
    commands=[
        *(estimate, init, token, import_site, check, doctor, controller),
        *(status, trace, shunts, hold, audit, sensors, firewalls, adopt, handover),
        *(why, report),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="spillway")
def main() -> None:
    """Switch approved transfers around the firewall and the IDS sensors."""
