"""Support for SciPass sites: an importer for their config, and their HTTP routes."""
