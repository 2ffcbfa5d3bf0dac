"""A way in for SciPass sites: their config and their routes. docs/scipass.md is the reference."""
