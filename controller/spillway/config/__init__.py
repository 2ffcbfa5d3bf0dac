"""The controller's TOML config. docs/configuration.md is the reference."""
