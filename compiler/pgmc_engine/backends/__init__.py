"""Back ends, each of which compiles ops to a callable."""
