"""The controller's TOML config. docs/reference/configuration.md is the reference."""
