"""Answers that change nothing: traces, previews and the boot file."""
