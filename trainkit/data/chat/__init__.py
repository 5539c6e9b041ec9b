"""Conversations and preference pairs: their layouts, templates and tokens."""
