"""Turns a row into a model's input tensors, and its answer into the row's result. Each kind of model has a module."""
