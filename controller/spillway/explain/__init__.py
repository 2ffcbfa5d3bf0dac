"""Explains the past from Zeek's logs and the controller's history, and asks a site's policy."""
