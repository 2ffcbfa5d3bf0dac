"""Answers that change nothing: traces, previews, probes and the boot file."""
