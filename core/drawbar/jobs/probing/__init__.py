"""Compares what code computes with what it computed when a result was stored. Its text and names may change."""
