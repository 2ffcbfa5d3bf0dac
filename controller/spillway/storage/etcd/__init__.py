"""The election of a leader through etcd, and the copy of its live records there."""
