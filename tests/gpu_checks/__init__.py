"""The checks of `make gpu-test`, which compare each CUDA path with the CPU. They need neither pytest nor a network."""
