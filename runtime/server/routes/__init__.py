"""The HTTP routes, one module for each group of resources. A route parses the request, calls and responds."""
