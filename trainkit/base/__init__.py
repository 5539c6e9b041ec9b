"""Errors, durable files, hashing, devices and seeding: what every other package stands on."""
