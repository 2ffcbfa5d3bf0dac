"""A domain's firewall cluster at work. docs/cluster.md describes it."""
