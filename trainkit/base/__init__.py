"""Errors, durable files, hashing, devices and seeding: used by every other package."""
