"""Records in, answers out. No I/O."""
