"""`check`: two recordings in, a report out."""
