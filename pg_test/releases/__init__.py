"""Each release's script, and a database that it made."""
