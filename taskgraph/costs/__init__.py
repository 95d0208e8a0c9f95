"""What tasks and copies cost: what has been measured, where it is kept, and the estimates made from it."""
