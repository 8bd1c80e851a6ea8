"""Decoding, preprocessing, augmentation and loading of images. The trainer and the runtime share this code."""
