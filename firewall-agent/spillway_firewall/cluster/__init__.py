"""The agent as a member of a firewall cluster. docs/cluster.md describes it."""
