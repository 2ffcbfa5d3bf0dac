"""Estimate from conn.log what Spillway would take off the firewall and the sensors."""
