"""The back end for OpenFlow 1.3 and 1.0 switches."""
