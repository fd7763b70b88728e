"""Tests of which inputs a prediction depends on."""
