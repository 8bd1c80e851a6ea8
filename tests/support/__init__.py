"""Fakes, generators and helpers that the tests share."""
