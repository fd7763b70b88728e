"""Figures and findings, written out."""
