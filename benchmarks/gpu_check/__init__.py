"""The stages of `make gpu-check`. They need tests/python on the path."""
