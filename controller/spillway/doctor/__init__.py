"""Check every link from Zeek to the switch, and say what to fix."""
