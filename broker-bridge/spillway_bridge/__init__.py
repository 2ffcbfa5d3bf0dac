"""Carries Zeek's requests to the controller and the outcomes back. It decides nothing."""
