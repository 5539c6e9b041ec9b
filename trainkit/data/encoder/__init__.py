"""Texts for an encoder: with their entities, in matching pairs, or by themselves."""
