"""The agent's work as a member of a firewall cluster. docs/reference/cluster.md describes it."""
