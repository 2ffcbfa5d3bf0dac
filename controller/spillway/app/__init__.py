"""The running controller: its domains, their wiring, reload and status."""
