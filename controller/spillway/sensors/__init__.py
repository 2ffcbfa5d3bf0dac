"""The service that balances a domain's traffic over its sensors."""
