"""Tests that drive Spillway only from outside, and so run against any of its versions."""
