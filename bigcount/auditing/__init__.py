"""Check a count by eye on a random sample, and give it an error bar."""
