"""Generate a new site's files for `spillway init`: its config, tokens, certificates and units."""
