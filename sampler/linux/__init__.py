"""What the kernel tells about another process."""
