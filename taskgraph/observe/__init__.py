"""What a run did: traces."""
