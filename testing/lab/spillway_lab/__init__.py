"""A Science DMZ in private namespaces, for the demo, the tests and for play."""
