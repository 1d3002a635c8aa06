"""The command line. Commands only parse, call and print."""
