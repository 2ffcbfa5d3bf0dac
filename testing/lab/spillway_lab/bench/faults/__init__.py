"""The fault benchmark breaks each part under load, and checks the switch's own table."""
