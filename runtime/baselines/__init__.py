"""The runtime side of the published baseline methods, behind the `Method` interface in `registry`."""
