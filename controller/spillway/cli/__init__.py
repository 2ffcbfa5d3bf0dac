"""The `spillway` command. `main.py` says how to add a subcommand."""
