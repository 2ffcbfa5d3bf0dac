"""A sensor-only site that zeekctl runs: its controller's config, and the programs to keep running.

The zeekctl plugin may use only the standard library, so it calls this package as a program.
"""
