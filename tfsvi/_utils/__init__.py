"""Argument checks, files, noise and other plumbing."""
