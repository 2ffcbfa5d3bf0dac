"""A zeekctl site whose policy follows a list, a config file and an intelligence feed."""

from spillway_lab.network import DTN, REMOTE
from support.zeekctl import WITHOUT_POLICY

_FEED = "#fields\tindicator\tindicator_type\tmeta.source\tmeta.remove\n"
NODE = f"set({DTN.ipv4}/32, [{DTN.ipv6}]/128)"


class LivePolicy:
    """The IPv4 peer is approved by the list, and the IPv6 peer by the option."""

    def __init__(self, folder):
        self._folder = folder
        self.set_list(REMOTE.ipv4)
        self.set_options(partners=f"[{REMOTE.ipv6}]/128")
        self.set_intel()

    def script(self, policies=None):
        policies = policies or (
            f'["listed"] = Spillway::Policy($local_nets={NODE}, $remote_nets=listed),'
            f'["optioned"] = Spillway::Policy($local_nets={NODE}, $remote_nets=partners)'
        )
        return f"""{WITHOUT_POLICY}
            @load frameworks/intel/removal
            option partners: set[subnet] = {{}};
            const listed = Spillway::nets_from("{self._folder}/partners.csv");
            redef Config::config_files += {{ "{self._folder}/options.cfg" }};
            redef Intel::read_files += {{ "{self._folder}/feed.intel" }};
            redef Spillway::policies += {{ {policies} }};
        """

    def set_list(self, *peers):
        rows = "".join(f"{peer};a partner\r\n" for peer in peers)
        (self._folder / "partners.csv").write_text(f"\ufeffNetwork;Owner\r\n{rows}")

    def set_options(self, **options):
        lines = (f"{name.replace('__', '::')} {value}\n" for name, value in options.items())
        self._replace("options.cfg", "".join(lines))

    def set_intel(self, *hosts, removed=()):
        flags = dict.fromkeys(hosts, "F") | dict.fromkeys(removed, "T")
        rows = "".join(f"{host}\tIntel::ADDR\tthe-feed\t{flag}\n" for host, flag in flags.items())
        self._replace("feed.intel", _FEED + rows)

    def _replace(self, name, text):
        """Zeek's own readers would miss a second change in one second, if it were made in place."""
        (new := self._folder / "new").write_text(text)
        new.replace(self._folder / name)
