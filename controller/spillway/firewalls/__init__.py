"""The service that runs a domain's firewall cluster and talks to the firewalls' agents."""
