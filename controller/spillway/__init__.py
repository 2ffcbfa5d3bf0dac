"""The Spillway controller. This file stays empty so that `spillway.api` loads alone."""
