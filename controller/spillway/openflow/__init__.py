"""OpenFlow 1.3: the wire format, one connection, and the listener."""
