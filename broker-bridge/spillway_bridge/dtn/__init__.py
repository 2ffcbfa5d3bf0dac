"""Runs on a transfer node, and reports what its server logs of encrypted control channels."""
