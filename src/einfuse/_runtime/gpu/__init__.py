"""Runs plans on a GPU. Weights and arena stay on the device."""
