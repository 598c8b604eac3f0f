"""The commands: parse what the user typed, then call the library."""
