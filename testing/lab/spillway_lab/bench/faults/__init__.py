"""`spillway bench faults`: break each part under load, and judge by the switch's own table."""
