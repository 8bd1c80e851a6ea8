"""Adding examples to a store, and building and calibrating the model that its examples define."""
