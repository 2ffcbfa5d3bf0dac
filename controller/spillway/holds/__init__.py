"""Holds and lasting revokes: how an operator stops bypasses."""
