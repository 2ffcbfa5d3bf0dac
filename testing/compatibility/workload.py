"""Shunts of every kind, which any version installs on the site in site.toml."""

from compatibility.deployment import flow

LABELS = {"policy": "project-x", "user": "alice", "path": "/data/x/1", "note": "ticket 4711"}
IPV6 = {"orig_h": "2001:db8:1::10", "resp_h": "2001:db8:2::20"}
HOSTS = {"orig_h": "192.0.2.11", "resp_h": "198.51.100.21"}

# The client and the request of each id.
SHUNTS = {
    "exact": ("zeek", {"action": "bypass", "match": flow(40000), "lifetime": 7200, **LABELS}),
    "early": ("zeek", {"action": "bypass", "match": flow(None, 50001), "idle_timeout": 900}),
    "inbound": ("zeek", {"action": "bypass", "match": flow(1, 2, "198.51.100.20", "192.0.2.200")}),
    "mirrored": ("zeek", {"action": "bypass", "match": flow(40002), "mirror": True}),
    "udp": ("zeek", {"action": "bypass", "match": flow(40003, proto="udp")}),
    "ipv6": ("zeek", {"action": "bypass", "match": flow(40004, **IPV6)}),
    "whitelist": ("zeek", {"action": "whitelist", "match": flow(40005)}),
    "clustered": ("zeek", {"action": "bypass", "match": flow(40006, orig_h="203.0.113.5")}),
    "clustered-whitelist": (
        "zeek",
        {"action": "whitelist", "match": flow(40007, orig_h="203.0.113.5")},
    ),
    "inline": ("zeek", {"action": "bypass", "match": flow(40008, orig_h="10.2.0.5", proto="udp")}),
    "passive": ("zeek", {"action": "whitelist", "match": flow(40009, orig_h="10.1.0.5")}),
    "block-flow": ("admin", {"action": "block", "match": flow(40010)}),
    "block-hosts": ("admin", {"action": "block", "match": HOSTS, "lifetime": 172800}),
    "block-local": ("admin", {"action": "block", "match": {"prefix": "10.2.0.66/32"}}),
    "block-remote": (
        "admin",
        {
            "action": "block",
            "match": {"prefix": "198.51.100.64/28"},
            "domain": "campus",
            "permanent": True,
        },
    ),
}
