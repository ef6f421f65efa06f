"""What a nest means on a GPU: which thread computes which point, and whether the device allows that."""
