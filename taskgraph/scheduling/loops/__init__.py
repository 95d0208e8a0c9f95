"""The compiled loops of planning. Each is compiled when a policy first calls it, and cached on disk."""
