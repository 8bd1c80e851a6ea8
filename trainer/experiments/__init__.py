"""Class-incremental and domain-incremental experiments, with their data set layouts and reports."""
