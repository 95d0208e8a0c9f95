"""What happened: the events that workers write, and their readers."""
