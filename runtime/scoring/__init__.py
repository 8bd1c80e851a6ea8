"""The mathematics of classification, as functions of arrays: statistics, head, domain lookup and rejection."""
