"""A way in for SciPass sites: their config and their routes. See docs/reference/scipass.md."""
