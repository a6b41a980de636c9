"""Pages for a browser: the file that `flame` writes, and the site that `web` serves."""
