"""Reading a CPython interpreter from outside."""
