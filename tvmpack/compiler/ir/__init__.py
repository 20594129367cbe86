"""The representation between front ends and schedules: tensors defined by expressions."""
