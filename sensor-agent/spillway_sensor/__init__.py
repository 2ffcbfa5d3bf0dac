"""The sensor agent, which keeps approved flows from Zeek with an XDP filter."""
