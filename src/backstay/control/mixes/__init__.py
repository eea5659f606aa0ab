"""Releases made of the components of two others."""
