"""The compiled library, the devices, and TensorFlow's private names."""
