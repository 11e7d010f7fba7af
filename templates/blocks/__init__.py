"""The definitions that the linker copies into generated modules: torch and the stdlib only."""
