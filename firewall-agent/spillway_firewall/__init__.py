"""The agent for Linux firewalls, which connects conntrack to the controller's API."""
