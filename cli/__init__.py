"""The `cil` command line, which parses arguments, calls the library and prints the results."""
