"""Reads states that other code has stored or made. Without a manifest, an array's meaning comes from its keys."""
