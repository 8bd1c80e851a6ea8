"""The encoders: one vision transformer that accepts prompts, its checkpoint readers, and its adapter."""
