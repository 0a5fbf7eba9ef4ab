"""TensorRT. Only `backend` and what it imports need the library."""
