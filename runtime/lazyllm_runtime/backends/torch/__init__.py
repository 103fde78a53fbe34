"""The checkpoint's own modules on torch, and the device memory that every GPU back end uses."""
