"""What a run did: traces, figures, pictures and the report."""
