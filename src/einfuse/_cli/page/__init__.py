"""`einfuse explain --html`: one page that needs no script and no other file."""
