"""States that other code has stored or made. They have no manifest, so the meaning of an array comes from its keys."""
