"""`einfuse.generate`: text from a language model."""
