"""Utilities that every other package uses: names, text formatting, paths, threads and the allocator."""
