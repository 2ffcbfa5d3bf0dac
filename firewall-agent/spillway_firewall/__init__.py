"""The agent for Linux firewalls: between conntrack and the controller's API."""
