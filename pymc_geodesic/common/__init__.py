"""Array types, errors, checks of arguments and memory, the progress line, and Ctrl-C."""
