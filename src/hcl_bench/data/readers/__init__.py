"""One reader for each input format. Every reader returns a `Source`."""
